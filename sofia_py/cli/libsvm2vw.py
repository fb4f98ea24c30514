"""The `libsvm2vw` command."""

from dataclasses import replace
from typing import Any

import click
from click.core import ParameterSource

from sofia_py.cli import options
from sofia_py.cli.tool import define_command, require_input
from sofia_py.io.read_options import ReadOptions
from sofia_py.runtime.errors import SettingError


@define_command(
    "libsvm2vw", example="libsvm2vw train.libsvm --labels binary | vw -d /dev/stdin --loss_function logistic"
)
@options.inputs_argument
@options.output_option
@options.vw_style_options
@options.add_read_options(line_buffered=True, namespaces=False)
def main(inputs: tuple[str, ...], output: str, read_options: ReadOptions, **style: Any) -> None:
    """Convert libsvm rows to Vowpal Wabbit's format.

    Numbers are validated and copied verbatim, unless VW would misread them. Any qid and comment are dropped.
    With exactly two file arguments, the second is the output if it ends in .vw and the first does not.
    Rows that are already in VW's format keep their namespaces.
    """
    from sofia_py.io.file_source import LocalFileSource
    from sofia_py.io.formats.number_text import FLOAT32_MAX
    from sofia_py.io.formats.vw_writer import VwWriter
    from sofia_py.io.paths import check_output_paths, get_extension, open_output

    require_input(*inputs)
    has_output_flag = click.get_current_context().get_parameter_source("output") != ParameterSource.DEFAULT
    is_output_positional = not has_output_flag and [get_extension(path) == "vw" for path in inputs] == [False, True]
    if is_output_positional:
        inputs, output = inputs[:1], inputs[-1]
    if get_extension(output) == "npy":
        raise SettingError(f"the output must be a text file in VW's format, got the .npy file {output}")
    check_output_paths(inputs or "-", [output])
    writer = VwWriter(**options.drop_none_values(**style))
    read_options = replace(read_options, max_value=FLOAT32_MAX, validate_only=True, verbatim_formats=("vw",))
    source = LocalFileSource(inputs, read_options)

    def convert_block(block: Any) -> tuple[Any, ...]:
        if is_output_positional and block.rows.vw_labels is not None:
            reason = f"{source.name} is already in VW's format, so {output} may be an input or the output"
            raise SettingError(f"{reason}; pass -o - to read it, or -o {output} to write it")
        return *writer.convert_rows(block.rows, block.parsed), writer.get_max_class(block.rows)

    results = source.map_decoded_blocks(convert_block)
    max_index, max_class = 0, 0.0
    with open_output(output) as out:
        for text, block_max_index, block_max_class in results:
            out.write(text)
            if read_options.line_buffered:
                out.flush()
            max_index, max_class = max(max_index, block_max_index), max(max_class, block_max_class)
    writer.warn_about_hash_bits(max_index, max_class)
