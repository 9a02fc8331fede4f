from numerics.runners.backends.torch_tensorrt import conditions, op_table


def test_every_conditional_converter_is_modelled_or_known_to_hold():
    names = {op.split(".")[1] for op in op_table.table().conditional if "." in op}
    on_tensorrt_rtx_only = {"convolution", "cumsum"}
    folded_or_always_taken = {"empty", "clone"}
    not_in_a_cpu_capture = {
        f"_scaled_dot_product_{kind}_attention" for kind in ("cudnn", "efficient", "flash")
    }
    assert names - conditions.CONDITIONS.keys() == (
        on_tensorrt_rtx_only | folded_or_always_taken | not_in_a_cpu_capture
    )
