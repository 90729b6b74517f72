"""Run the Python blocks of Markdown pages as a reader would: `python tests/run_examples.py [--gpu] PAGE...`.

A page's blocks share their variables. A block that begins with `# Needs a GPU.` is left out, unless `--gpu` is given,
which runs only the pages that have one. A block whose last line is `# SomeError: ...` must raise that error.
One that begins with `# Downloads a model` is left to the tests that may reach the hub.
"""

import multiprocessing
import os
import re
import sys
import tempfile
from pathlib import Path

from tokenspeed_kernel.registry import KernelRegistry, load_builtin_kernels

ROOT = Path(__file__).parents[1]
NEEDS_GPU, DOWNLOADS = "# Needs a GPU.", "# Downloads a model"


def examples_of(path):
    """For each page in the file, its blocks and the lines that they start on. `## NAME.md` begins another page."""
    text, pages = path.read_text(), [[]]
    for found in re.finditer(r"^## \S+\.md$|^```python\n(.*?)^```", text, re.MULTILINE | re.DOTALL):
        if found[1] is None:
            pages.append([])
        elif not found[1].startswith(DOWNLOADS):
            pages[-1].append((text.count("\n", 0, found.start(1)), found[1]))
    return [blocks for blocks in pages if blocks]


def run_block(path, line, source, variables):
    expected = re.search(r"^# (\w+Error)\b.*\n(#.*\n)*\Z", source, re.MULTILINE)
    try:
        # The blank lines make a traceback point into the page.
        exec(compile("\n" * line + source, path, "exec"), variables)
    except Exception as error:
        if not expected or type(error).__name__ != expected[1]:
            raise
    else:
        assert not expected, f"{path}:{line} raised no {expected[1]}"


def run_page(path, blocks):
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        for name in ("benchmarks", "examples", "tests"):
            os.symlink(ROOT / name, name)
        os.environ["TOKENSPEED_KERNEL_TUNING_FILE"] = os.path.join(folder, "tuning.json")
        variables = {"__name__": "__main__"}
        for line, source in blocks:
            run_block(path, line, source, variables)


def main(arguments):
    on_gpu = "--gpu" in arguments
    # Imported once for all pages. Each then starts with an empty registry, as a new process does.
    load_builtin_kernels()
    KernelRegistry.reset()
    # Examples register kernels and set policies for their whole process, so each page gets its own. CUDA cannot fork.
    processes = multiprocessing.get_context("spawn" if on_gpu else "fork")
    failed = 0
    for path in [Path(name).resolve() for name in arguments if name != "--gpu"]:
        for blocks in examples_of(path):
            for_cpu = [block for block in blocks if not block[1].startswith(NEEDS_GPU)]
            if on_gpu and for_cpu == blocks:
                continue
            page = processes.Process(target=run_page, args=(path, blocks if on_gpu else for_cpu))
            page.start()
            page.join()
            failed += page.exitcode != 0
    return f"the examples of {failed} pages failed" if failed else 0


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
