"""Parsing, mapping and converting text."""

import sys
from functools import partial
from itertools import islice

import numpy as np

from bench.harness import CORE_COUNT, compare_timings, is_peer_installed
from bench.speed.case import CaseResult, check_agreement
from sofia_py.io.file_source import LocalFileSource
from sofia_py.rows.block import Rows
from sofia_py.runtime.threads import use_threads


def measure_parsing(inputs):
    if not is_peer_installed("readsparse"):
        return
    import readsparse

    for name, path, count in ("kin8nm rows", inputs.kin8nm, 60), ("sparse text", inputs.sparse_text, 38):
        large_path = str(inputs.repeat_file(path, count))

        def read_without_parsing(large_path=large_path):
            with open(large_path, "rb") as file:
                while file.read(1 << 20):
                    pass

        timings = compare_timings(
            {
                "sofia": partial(_count_rows, large_path),
                "peer": lambda large_path=large_path: readsparse.read_sparse(
                    large_path, use_double=False, ignore_zeros=False
                )["X"],
                "copy": read_without_parsing,
            }
        )
        sofia, peer = (
            Rows.concatenate(list(LocalFileSource([large_path]).iter_blocks())).to_sparse(),
            timings["peer"].result,
        )
        check_agreement(np.array_equal(sofia.indices - 1, peer.indices) and np.allclose(sofia.values, peer.data), name)
        rate = count * path.stat().st_size / timings["sofia"].seconds / 1e6
        note = f"{rate:.0f} MB/s; {_format_relative_speed(timings)} of the speed of an unparsed read"
        yield CaseResult(
            f"Parsing 45 MB of {name}, one thread", timings["sofia"], "readsparse", timings["peer"], 10, note
        )


def _count_rows(path):
    with use_threads(1):
        return sum(map(len, LocalFileSource([path]).iter_blocks()))


def measure_mapping(inputs):
    if not is_peer_installed("readsparse"):
        return
    import readsparse

    rows, output_path = inputs.repeat_file(inputs.kin8nm, 100), inputs.directory / "mapped.libsvm"
    command = f"sofia-map {inputs.centres} {rows} --gamma 0.5"
    peer = f"{sys.executable} -m bench.speed.peer_mapping {inputs.centres}"
    peer_timing = compare_timings({"peer": f"{peer} {rows} /dev/null"}, 1)["peer"]
    timings = compare_timings(
        {
            "sofia": f"{command} --threshold 0.01 > /dev/null",
            "top": f"{command} --top-k 20 > /dev/null",
            "one": f"{command} --threshold 0.01 --threads 1 > /dev/null",
            "two": f"{command} --threshold 0.01 --threads 2 > /dev/null",
        },
        5,
    )
    compare_timings(
        {"sofia": f"{command} --threshold 0.01 > {output_path}", "peer": f"{peer} {inputs.kin8nm} {output_path}.peer"},
        1,
    )
    with open(output_path, "rb") as file:
        output_path.with_suffix(".head").write_bytes(b"".join(islice(file, 6530)))
    sofia, expected = (
        readsparse.read_sparse(str(path))["X"] for path in (output_path.with_suffix(".head"), f"{output_path}.peer")
    )
    difference = abs(sofia - expected).data  # A value at the threshold may be kept by only one.
    check_agreement(difference.max() < 0.01001 and (difference > 1e-5).mean() < 1e-4, "mapped features")

    note = f"{output_path.stat().st_size / timings['sofia'].seconds / 1e9:.1f} GB/s of text"
    peer_name = "scikit-learn and readsparse"
    yield CaseResult("Mapping 653,000 rows to 1,000 RBF features", timings["sofia"], peer_name, peer_timing, 25, note)
    yield CaseResult("The same with `--top-k 20`", timings["top"], "our threshold", timings["sofia"], 1)
    if CORE_COUNT > 1:
        yield CaseResult("The same on two threads", timings["two"], "our one thread", timings["one"], 1.7)


def measure_conversion(inputs):
    rows, mapped = inputs.repeat_file(inputs.kin8nm, 100), inputs.directory / "mapped.libsvm"
    if not mapped.exists():
        compare_timings({"map": f"sofia-map {inputs.centres} {rows} --gamma 0.5 --threshold 0.01 > {mapped}"}, 1)
    sofia, sed = f"libsvm2vw {mapped}", f"LC_ALL=C sed 's/ / |n /' {mapped}"
    timings = compare_timings(
        {"sofia": f"{sofia} > /dev/null", "sed": f"{sed} > /dev/null", "copy": f"cat {mapped} > /dev/null"}
    )
    checksums = compare_timings({"sofia": f"{sofia} | cksum", "sed": f"{sed} | cksum"}, 1)
    check_agreement(checksums["sofia"].result == checksums["sed"].result, "VW text")
    note = (
        f"{mapped.stat().st_size / timings['sofia'].seconds / 1e9:.1f} GB/s; {_format_relative_speed(timings)} of `cat`"
    )
    yield CaseResult(
        "`libsvm2vw` on that output", timings["sofia"], "`sed`, which checks nothing", timings["sed"], 0.7, note
    )


def _format_relative_speed(timings):
    return f"{timings['copy'].seconds / timings['sofia'].seconds:.0%}"
