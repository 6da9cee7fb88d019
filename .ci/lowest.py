"""Write pip constraints that hold each dependency at the lowest version that it may have."""

import re
import sys
import tomllib
from pathlib import Path

project = tomllib.loads(Path("pyproject.toml").read_text("utf-8"))["project"]
extras = project["optional-dependencies"].values()
requirements = [*project["dependencies"], *(x for extra in extras for x in extra)]
requirements = [x for x in requirements if not x.startswith("torch")]  # the tests pin their own
floors = filter(None, (re.match(r"([\w-]+)(?:\[.*\])?>=([\d.]+)", x) for x in requirements))

path = Path(sys.argv[1])
path.parent.mkdir(exist_ok=True)
path.write_text("".join(f"{floor[1]}=={floor[2]}\n" for floor in floors), "utf-8")
