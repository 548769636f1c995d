"""No files of the package import each other in a circle, even inside a function or under TYPE_CHECKING."""

import graphlib

import grimp


def test_no_files_import_each_other_in_a_circle():
    graph = grimp.build_graph("torch_tpu", cache_dir=None)
    imports = {module: graph.find_modules_directly_imported_by(module) for module in graph.modules}
    del imports["torch_tpu"]  # it names the public API for type checkers, and loads each name on first use
    assert len(imports) > 100
    graphlib.TopologicalSorter(imports).prepare()  # its error lists the circle
