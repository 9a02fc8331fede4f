"""The backend's part of a repro script, which must need only torch and TensorRT."""

REPRO = """\
def run(model, inputs):
    import tempfile

    import {module} as trt

    logger = trt.Logger(trt.Logger.WARNING)
    trt.init_libnvinfer_plugins(logger, "")
    builder = trt.Builder(logger)
    network = builder.create_network(1 << int(trt.NetworkDefinitionCreationFlag.STRONGLY_TYPED))
    parser, config = trt.OnnxParser(network, logger), builder.create_builder_config()
    for name, on in {flags!r}.items():
        if hasattr(trt.BuilderFlag, name):
            (config.set_flag if on else config.clear_flag)(getattr(trt.BuilderFlag, name))
    feed = {{f"input{{index}}": each for index, each in enumerate(inputs)}}
    exported = torch.onnx.export(model, inputs, dynamo=True, verbose=False, input_names=list(feed))
    with tempfile.TemporaryDirectory() as folder:
        exported.save(f"{{folder}}/model.onnx", external_data=True)
        if not parser.parse_from_file(f"{{folder}}/model.onnx"):
            raise RuntimeError([parser.get_error(index).desc() for index in range(parser.num_errors)])
        plan = builder.build_serialized_network(network, config)
    assert plan is not None, "the build failed"
    runtime = trt.Runtime(logger)
    engine = runtime.deserialize_cuda_engine(plan)
    context, tensors = engine.create_execution_context(), {{}}
    dtypes = {{{dtypes}}}
    for name in map(engine.get_tensor_name, range(engine.num_io_tensors)):
        shape, dtype = tuple(context.get_tensor_shape(name)), dtypes[engine.get_tensor_dtype(name).name]
        assert -1 not in shape, f"{{name}} has a data-dependent shape, and needs an IOutputAllocator"
        memory = torch.empty(torch.Size(shape).numel() + 1, dtype=dtype, device="cuda")  # Never null.
        tensors[name] = memory[:-1].view(shape)
        if name in feed:
            tensors[name].copy_(feed[name])
        assert context.set_tensor_address(name, memory.data_ptr())
    stream = torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    assert context.execute_async_v3(stream.cuda_stream)
    stream.synchronize()
    return [tensors[output.name].cpu() for output in exported.model.graph.outputs]"""
