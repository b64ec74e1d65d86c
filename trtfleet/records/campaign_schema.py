"""The campaign file's JSON Schema, for editors."""

from __future__ import annotations

from typing import Any

from trtfleet.records.campaign import Campaign
from trtfleet.records.capabilities import BACKENDS
from trtfleet.records.metrics import metric_names, task_names
from trtfleet.records.model_spec import POSTPROCESSES
from trtfleet.records.settings import FILLED_IN_KEYS

_Schema = dict[str, Any]
_TEXT = {"type": "string"}
# pydantic describes the validated values, and a file may be shorter. These keys take another form.
_SHORT_FORMS: dict[str, dict[str, _Schema]] = {
    "ModelSpec": {"evaluation": _TEXT, "calibration": _TEXT, "classes": _TEXT},
    "ImageSettings": {
        "crop": {"type": "integer", "exclusiveMinimum": 0},
        "mean": {"type": "number"},
        "std": {"type": "number", "exclusiveMinimum": 0},
    },
    "SearchSettings": {"confirm": {"type": "boolean"}},
}
_BRACKETS_OPTIONAL = ("Space", "Runtime", "SearchSettings", "HardwareSettings")


def campaign_schema() -> _Schema:
    """What `load_campaign` accepts, but for what depends on files or on several keys."""
    schema: _Schema = _for_toml(Campaign.model_json_schema(ref_template="#/definitions/{model}"))
    tables = schema.pop("$defs")
    for name, table in tables.items():
        keys = table.get("properties", {})
        for key in FILLED_IN_KEYS:
            keys.pop(key, None)
        for key, form in _SHORT_FORMS.get(name, {}).items():
            _allow(keys[key], form)
        for value in keys.values() if name in _BRACKETS_OPTIONAL else ():
            listing = value.get("additionalProperties") or value
            if listing.get("type") == "array":
                _allow(listing, listing["items"])
    del tables["CampaignContext"]
    for table in (schema, tables["Runtime"]):
        table["required"].remove("name")
    tables["Runtime"]["properties"]["backend"]["enum"] = list(BACKENDS)
    model = tables["ModelSpec"]["properties"]
    model["task"]["enum"] = list(task_names())
    model["metric"]["examples"] = list(metric_names())
    model["postprocess"]["examples"] = list(POSTPROCESSES)
    # The draft that editors support best.
    return {"$schema": "http://json-schema.org/draft-07/schema#", **schema, "definitions": tables}


def _allow(schema: _Schema, form: _Schema) -> None:
    usual = {key: schema.pop(key) for key in list(schema) if key not in ("description", "default")}
    schema["anyOf"] = [*usual.get("anyOf", [usual]), form]


def _for_toml(schema: Any) -> Any:
    """Without null, which TOML lacks, and in the words of draft 7."""
    if isinstance(schema, list):
        return [_for_toml(it) for it in schema if it != {"type": "null"}]
    if not isinstance(schema, dict):
        return schema
    plain = {
        "items" if key == "prefixItems" else key: _for_toml(value)
        for key, value in schema.items()
        if value is not None and not (key in ("title", "format") and isinstance(value, str))
    }
    if len(plain.get("anyOf", ())) == 1:
        plain = plain.pop("anyOf")[0] | plain
    return plain
