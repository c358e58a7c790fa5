"""docs/api.md lists every public name and no other, with its real signature.

The first cell of each table row is read. A name belongs to the module in the heading above, and a `.member` to the name
before it.
"""

import dataclasses
import inspect
import pkgutil
import re
import sys

import pytest
from support.doc_blocks import ROOT

import farside as far

MODULES = ["farside", *(f"farside.{name}" for name in far._SUBMODULES), "farside_server"]
# The classes that users are given but cannot import from a public module, and where each lives.
GIVEN_HEADING = "Objects that you are given"
GIVEN = {
    "BatchNormResult": "nn",
    "DebugInfo": "runtime.handles",
    "Device": "runtime.devices",
    "ErrorReport": "runtime.incident",
    "Function": "tracing.function",
    "IssuedOp": "runtime.incident",
    "Layout": "mesh.layout",
    "Operation": "parallel.operation",
    "Profile": "insight.profile",
    "Holding": "runtime.execution.holdings",
    "MemoryReport": "runtime.context.memory",
    "RecordedOp": "autodiff.registry",
    "Replica": "parallel.operation",
    "Traffic": "core.traffic",
    "WorkerStatus": "runtime.context",
}
NOT_CONSTRUCTED = {"Context", "Graph", "Tensor", *GIVEN}
# Members with no underscore that only other parts of the package use.
INTERNAL = {
    "RecordedOp": "device devices gradient name output_specs saved_inputs saved_outputs specs zeros",
}


@dataclasses.dataclass
class Entry:
    section: str
    name: str
    signature: str
    standard: bool
    members: dict[str, str] = dataclasses.field(default_factory=dict)  # each with its signature, or ""

    @property
    def value(self):
        module = f"farside.{GIVEN[self.name]}" if self.section == GIVEN_HEADING else self.section
        return pkgutil.resolve_name(f"{module}:{self.name}")


def read_reference():
    entries, section, standard = [], None, False
    for line in (ROOT / "docs" / "api.md").read_text().splitlines():
        if line.startswith("## "):
            section = line[3:].strip("`")
        elif line.startswith("| `"):
            for span in re.findall(r"`(.*?)`", line.split("|")[1]):
                dot, name, signature = re.fullmatch(r"(\.?)(\w+)(.*)", span).groups()
                if dot:
                    entries[-1].members[name] = signature
                else:
                    entries.append(Entry(section, name, signature, standard))
        elif line.startswith("| "):
            standard = line.startswith("| Standard names ")
    return entries


ENTRIES = read_reference()


def signature_of(function):
    """As the reference writes it: no annotations, no `self`, and double quotes."""
    parameters = [p.replace(annotation=p.empty) for p in inspect.signature(function).parameters.values()]
    text = str(inspect.Signature([p for p in parameters if p.name != "self"]))
    return text.replace("'", '"').replace("<factory>", "{}")


def members_of(cls):
    """Public attributes that Farside's classes define or declare, or that their methods set on `self`."""
    names = set()
    for base in cls.__mro__:
        if base.__module__.startswith("farside"):
            names |= {*vars(base), *inspect.get_annotations(base)}
            source = inspect.getsource(sys.modules[base.__module__])
            body = re.search(rf"^class {base.__name__}\b.*\n(?:(?: .*)?\n)*", source, re.MULTILINE)[0]
            names |= set(re.findall(r"\bself\.(\w+)", body))
    return {name for name in names if not name.startswith("_")}


def test_the_sections_are_the_public_modules():
    assert {entry.section for entry in ENTRIES} == {*MODULES, GIVEN_HEADING}
    on_disk = {module.name for module in pkgutil.iter_modules(far.__path__) if not module.ispkg}
    assert on_disk == {*far._SUBMODULES, "_moved", "joblib"}


@pytest.mark.parametrize("section", [*MODULES, GIVEN_HEADING])
def test_the_names_are_the_public_ones(section):
    if section == "farside":
        public = set(dir(far)) - set(far._SUBMODULES)
    else:
        public = GIVEN if section == GIVEN_HEADING else pkgutil.resolve_name(section).__all__
    assert sorted(entry.name for entry in ENTRIES if entry.section == section) == sorted(public)


def test_the_members_are_the_public_ones():
    classes = {entry.value: entry for entry in ENTRIES if inspect.isclass(entry.value) and not entry.standard}
    assert [entry.name for entry in ENTRIES if entry.members and entry.value not in classes] == []
    for cls, entry in classes.items():
        accounted = set()
        for listed in filter(None, map(classes.get, cls.__mro__)):
            accounted |= {*listed.members, *INTERNAL.get(listed.name, "").split()}
            if listed.signature and dataclasses.is_dataclass(listed.value):  # each argument is also an attribute
                accounted |= {field.name for field in dataclasses.fields(listed.value)}
        assert accounted == members_of(cls), entry.name


def test_the_signatures_are_the_real_ones():
    for entry in ENTRIES:
        value = entry.value
        inherits = entry.section == "farside.errors" and "__init__" not in vars(value)
        shown = callable(value) and not (entry.standard or inherits or entry.name in NOT_CONSTRUCTED)
        assert entry.signature == (signature_of(value) if shown else ""), entry.name
        for name, signature in entry.members.items():
            member = getattr(value, name, None)
            assert signature == (signature_of(member) if callable(member) else ""), f"{entry.name}.{name}"
