"""Reads a JSON list of values, and prints whether each conforms to a schema. Usage: validate_json.py SCHEMA"""

import json
import sys
from pathlib import Path

from jsonschema.validators import validator_for

schema = json.loads(Path(sys.argv[1]).read_bytes())
draft = validator_for(schema)
draft.check_schema(schema)
json.dump(list(map(draft(schema).is_valid, json.load(sys.stdin.buffer))), sys.stdout)
