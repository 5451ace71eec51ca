"""Format a job's manifests as YAML for kubectl."""

import json
import re
from typing import Any

import yaml

from chronorec.k8s.manifests import Manifests


class _QuotingDumper(yaml.SafeDumper):
    """Quote all string values: kubectl parses y, n, 1e3 and 089 as booleans or numbers, unlike PyYAML."""

    def choose_scalar_style(self) -> str:
        event: Any = self.event
        is_field_name = self.simple_key_context and re.fullmatch(r"[a-z][a-zA-Z]{2,}", event.value)
        is_plain = not event.tag.endswith(":str") or (is_field_name and event.implicit[0])
        return "" if is_plain else '"'


def format_manifests(manifests: Manifests) -> str:
    # kubectl applies documents in order, so the NetworkPolicy comes first. The JSON round trip avoids YAML anchors.
    documents = json.loads(json.dumps([manifests.network_policy, manifests.job, manifests.service]))
    return yaml.dump_all(documents, Dumper=_QuotingDumper, sort_keys=False, width=2**16)
