"""The life of a layer's weights: prepared, prepared again, reloaded, copied, moved, and half prepared."""

import copy
import io
import pickle
import weakref
from types import SimpleNamespace

import attrs
import pytest
import torch
from torch.testing import assert_close

import tokenspeed_kernel as tk
from tokenspeed_kernel.ops.moe import fingerprint, layer, preparation
from tokenspeed_kernel.ops.moe.fingerprint import fingerprints_of
from tokenspeed_kernel.ops.moe.layer import layer_of
from tokenspeed_kernel.ops.moe.padding import Projection, replace_weights

NAMES = ("w13_weight", "w2_weight")


def plan_for(kind="unquant", **options):
    return tk.moe_plan(kind, torch.float32, **options)


def shuffle(plan, w):
    """Like a vendor's preprocessor, it keeps the shapes, adds attributes, and does harm if it runs twice."""
    w.w13_weight.copy_(w.w13_weight.roll(1, 1))
    w.w2_weight.div_(4)
    factor, zeros = w.w2_weight.new_full((), 4), w.w2_weight.new_zeros(w.w2_weight.shape[:2])
    w.factor, w.shift = torch.nn.Parameter(factor), {"rows": 1}
    w.w2_weight_bias = torch.nn.Parameter(zeros)


def unshuffled(reference, w, **call):
    plain = SimpleNamespace(**vars(w))
    plain.w13_weight, plain.w2_weight = w.w13_weight.roll(-w.shift["rows"], 1), w.w2_weight * w.factor
    return reference(w=plain, **call)


@pytest.fixture(params=["module", "namespace"])
def case(request, device, make_experts, make_tokens, moe_kernel):
    """A layer that has been prepared once for a shuffling kernel."""
    moe_kernel(run=unshuffled, weight_preprocessor=shuffle)
    plan, w = plan_for(), make_experts(device=device, module=request.param == "module")
    x, logits = make_tokens(w)
    top = logits.topk(2)

    def run(w, plan=plan):
        return tk.moe_apply(plan, x.to(w.w2_weight.device), w, None, *(t.to(w.w2_weight.device) for t in top))

    def check(w, seed=0):
        expected = run(make_experts(device=device, seed=seed), plan_for(solution="reference"))
        assert_close(run(w), expected, check_device=False)

    def load(seed, names=NAMES, experts=slice(None)):
        for name in names:
            getattr(w, name).data[experts] = getattr(make_experts(device=device, seed=seed), name)[experts]

    tk.moe_process_weights(plan, w)
    return SimpleNamespace(plan=plan, w=w, run=run, check=check, load=load)


@pytest.mark.parametrize("clone", [lambda w: w, copy.copy, copy.deepcopy, lambda w: pickle.loads(pickle.dumps(w))])
def test_preparing_again_is_harmless_on_the_layer_and_its_copies(case, clone):
    w = clone(case.w)
    case.check(w)
    tk.moe_process_weights(case.plan, w)
    tk.moe_process_weights(plan_for(a2a_backend="none"), w)
    case.check(w)


@pytest.mark.parametrize("case", ["module"], indirect=True)
def test_a_prepared_module_can_move_but_not_be_cast(case):
    case.w._apply(lambda tensor: tensor.to("cpu", copy=True))  # what .to() does, here even on the CPU
    tk.moe_process_weights(case.plan, case.w)
    case.check(case.w)
    case.w.half()
    with pytest.raises(ValueError, match=r"w\.w13_weight was a torch\.float32 tensor .* is now a torch\.float16"):
        case.run(case.w)
    with pytest.raises(ValueError, match="still in that kernel's layout"):
        tk.moe_process_weights(tk.moe_plan("unquant", torch.float16), case.w)


@pytest.mark.parametrize("seed", [0, 7])
def test_weights_reloaded_in_place_are_prepared_again(case, seed):
    case.load(seed)
    for _ in range(2):
        tk.moe_process_weights(case.plan, case.w)
        case.check(case.w, seed)


def replace(w, name, new):
    setattr(w, name, torch.nn.Parameter(new) if isinstance(w, torch.nn.Module) else new)


LOADERS = {
    "copy_": lambda w, name, new: getattr(w, name).copy_(new),
    "data.copy_": lambda w, name, new: getattr(w, name).data.copy_(new),
    "a view of data": lambda w, name, new: [row.copy_(new[i]) for i, row in enumerate(getattr(w, name).data)],
    "data =": lambda w, name, new: setattr(getattr(w, name), "data", new),
    "a new tensor": replace,
}


@pytest.mark.parametrize("loader", LOADERS)
@pytest.mark.parametrize("module", [False, True])
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_reloaded_weights_do_not_run_until_they_are_prepared(
    device, make_experts, make_tokens, moe_kernel, loader, module, mode
):
    moe_kernel(run=unshuffled, weight_preprocessor=shuffle)
    with mode():
        plan, w = plan_for(), make_experts(device=device, module=module)
        (x, logits), held = make_tokens(w), w.w13_weight
        held.weight_loader = print
        tk.moe_process_weights(plan, w)
        assert w.w13_weight is held and held.weight_loader is print
        for seed in 0, 7:
            for name in NAMES:
                LOADERS[loader](w, name, getattr(make_experts(device=device, seed=seed), name))
            for _ in range(2):
                with pytest.raises(ValueError, match=r"w\.w13_weight has changed .* call moe_process_weights"):
                    tk.moe_apply(plan, x, w, logits)
            tk.moe_process_weights(plan, w)
            expected = tk.moe_apply(plan_for(solution="reference"), x, make_experts(device=device, seed=seed), logits)
            assert_close(tk.moe_apply(plan, x, w, logits), expected)


@pytest.mark.parametrize("clone", [lambda w: w, copy.deepcopy, lambda w: pickle.loads(pickle.dumps(w))])
@pytest.mark.parametrize("backend", [None, "aot_eager"])
def test_one_reloaded_expert_is_noticed_in_copies_and_compiled_calls(case, make_tokens, clone, backend):
    torch.compiler.reset()
    w = clone(case.w)
    x, logits = make_tokens(w)

    def step():
        return tk.moe_apply(case.plan, x, w, logits)

    run = torch.compile(step, fullgraph=True, backend=backend) if backend else step
    assert torch.equal(run(), step())
    w.w2_weight.data[5].mul_(4)
    with pytest.raises(ValueError, match=r"w\.w2_weight has changed"):
        run()


@pytest.mark.parametrize("case", ["module"], indirect=True)
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_a_moved_layer_that_only_runs_compiled_is_watched(case, make_tokens, mode):
    torch.compiler.reset()
    case.w._apply(torch.clone)
    x, logits = make_tokens(case.w)
    compiled = torch.compile(lambda: tk.moe_apply(case.plan, x, case.w, logits), fullgraph=True, backend="aot_eager")
    with mode():
        assert torch.equal(compiled(), compiled())
        case.load(7)
        with pytest.raises(ValueError, match="has changed"):
            compiled()


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda w: pickle.loads(pickle.dumps(w))])
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_a_copied_layer_that_only_runs_compiled_is_watched(case, make_tokens, clone, mode):
    torch.compiler.reset()
    with mode():
        w = clone(case.w)
        x, logits = make_tokens(w)
        compiled = torch.compile(lambda: tk.moe_apply(case.plan, x, w, logits), fullgraph=True, backend="aot_eager")
        assert torch.equal(compiled(), compiled())
        w.w2_weight.data[5].mul_(4)
        with pytest.raises(ValueError, match=r"w\.w2_weight has changed"):
            compiled()


@pytest.mark.parametrize("clone", [lambda w: w, copy.deepcopy])
@pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
def test_compiled_calls_do_not_read_untouched_weights(case, make_tokens, monkeypatch, clone, backend):
    torch.compiler.reset()
    w = clone(case.w)
    x, logits = make_tokens(w)
    compiled = torch.compile(lambda: tk.moe_apply(case.plan, x, w, logits), fullgraph=True, backend=backend)
    expected = compiled()
    monkeypatch.setattr(preparation, "fingerprints_of", pytest.fail)
    with torch.compiler.set_stance("fail_on_recompile"):
        assert torch.equal(compiled(), expected)


def test_a_layer_that_the_last_release_pickled_stays_prepared(case):
    """It named the fingerprints' module, class and field otherwise."""
    pickled = pickle.dumps(case.w, protocol=2)
    for new, old in (
        (b"moe.fingerprint\nFingerprint", b"moe.marks\nMark"),
        (b"X\x0c\x00\x00\x00fingerprints", b"X\x05\x00\x00\x00marks"),
    ):
        assert new in pickled
        pickled = pickled.replace(new, old)
    case.check(pickle.loads(pickled))


def test_an_older_pickle_gets_the_defaults_of_what_it_lacks(case, monkeypatch):
    def older(record):
        return {
            k: v for k, v in attrs.asdict(record, recurse=False).items() if k not in ("ranks", "scalings", "function")
        }

    state = preparation.Preparation.__getstate__
    with monkeypatch.context() as patch:
        patch.setattr(layer._Record, "__getstate__", older)
        patch.setattr(
            preparation.Preparation, "__getstate__", lambda self: state(self) | {"settings": self.settings[2:]}
        )
        pickled = pickle.dumps(case.w)
    assert b"scalings" not in pickled
    case.check(pickle.loads(pickled))


def test_a_new_parameter_on_the_same_memory_is_watched(case):
    case.w.w2_weight = torch.nn.Parameter(case.w.w2_weight.data)
    case.check(case.w)
    case.load(7, NAMES[1:])
    with pytest.raises(ValueError, match=r"w\.w2_weight has changed"):
        case.run(case.w)


def test_without_version_counters_contents_are_compared(case, monkeypatch):
    monkeypatch.setattr(fingerprint, "version_of", lambda tensor: object())
    case.check(case.w)
    case.load(7)
    with pytest.raises(ValueError, match="has changed"):
        case.run(case.w)


def test_preparing_again_sees_writes_that_no_counter_does(case, make_experts, device):
    for name in NAMES:
        new = getattr(make_experts(device=device, seed=7), name)
        getattr(case.w, name).untyped_storage().copy_(new.untyped_storage())
    tk.moe_process_weights(case.plan, case.w)
    case.check(case.w, 7)


def reallocate(plan, w):
    """Like the vendors' preprocessors, it puts its results into new memory."""
    first, second = Projection(w.w13_weight.roll(1, 1), None, None), Projection(w.w2_weight / 4, None, None)
    replace_weights(w, first, second, {"factor": w.w2_weight.new_full((), 4), "peak": w.w2_weight.amax()})
    w.shift = {"rows": 1}


@pytest.mark.parametrize("module", [False, True])
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_a_reload_in_place_is_prepared_where_a_graph_reads(device, make_experts, make_tokens, moe_kernel, module, mode):
    moe_kernel(run=unshuffled, weight_preprocessor=reallocate)
    with mode():
        plan, w = plan_for(), make_experts(device=device, module=module)
        (x, logits), checkpoint = make_tokens(w), w.w13_weight.data
        tk.moe_process_weights(plan, w)
        captured, twin = {name: getattr(w, name).data for name in (*NAMES, "peak")}, copy.copy(w)
        for seed in 7, 8:
            new = make_experts(device=device, seed=seed)
            expected = tk.moe_apply(plan_for(solution="reference"), x, new, logits)
            for name in NAMES:
                getattr(w, name).data.copy_(getattr(new, name))
            for holder in w, twin:
                tk.moe_process_weights(plan, holder)
                assert_close(tk.moe_apply(plan, x, holder, logits), expected)
            tk.moe_process_weights(plan, new)
            assert all(torch.equal(tensor, getattr(new, name)) for name, tensor in captured.items())

        # Memory that the caller brought is never written.
        new = make_experts(device=device)
        for name in NAMES:
            getattr(w, name).data = getattr(new, name)
        tk.moe_process_weights(plan, w)
        assert torch.equal(checkpoint, new.w13_weight)
        assert torch.equal(checkpoint, make_experts(device=device).w13_weight)


@pytest.mark.gpu
def test_a_graph_replays_weights_that_were_reloaded_in_place(device, make_experts, make_tokens, moe_kernel):
    moe_kernel(run=lambda _, x, w, **call: x * w.peak + w.w2_weight[0, :, 0], weight_preprocessor=reallocate)
    plan, w = plan_for(), make_experts(device=device, module=True)
    x, logits = make_tokens(w)
    tk.moe_process_weights(plan, w)
    args = plan, x, w, None, *logits.topk(2)
    before = tk.moe_apply(*args)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        result = tk.moe_apply(*args)
    w.load_state_dict(make_experts(device=device, module=True, seed=7).state_dict())
    tk.moe_process_weights(plan, w)
    graph.replay()
    assert torch.equal(result, tk.moe_apply(*args)) and not torch.equal(result, before)


def test_weights_are_read_only_after_they_were_touched(case, monkeypatch):
    reads = []
    monkeypatch.setattr(preparation, "fingerprints_of", lambda tensors: reads.append(1) or fingerprints_of(tensors))
    for touches in 0, 1, 2:
        case.check(case.w)
        case.check(case.w)
        assert len(reads) == touches
        case.w.w2_weight.data.mul_(1)


def test_replaced_weights_are_freed_and_noticed_at_the_same_address(case, device):
    old = weakref.ref(case.w.w2_weight.untyped_storage())
    replace(case.w, "w2_weight", case.w.w2_weight.detach().clone())
    assert old() is None
    if device.type == "cpu":
        memory = case.w.w2_weight.detach().numpy()
        replace(case.w, "w2_weight", torch.from_numpy(memory))
        case.check(case.w)
        memory *= 4
        replace(case.w, "w2_weight", torch.from_numpy(memory))
        with pytest.raises(ValueError, match=r"w\.w2_weight has changed"):
            case.run(case.w)


def test_a_prepared_tensor_computes_and_saves_as_a_plain_one(case):
    tensor, file = case.w.w13_weight, io.BytesIO()
    torch.save(tensor, file)
    file.seek(0)
    loaded = torch.load(file, weights_only=True)
    assert torch.equal(loaded, tensor) and type(tensor + 1) is type(tensor.data) is torch.Tensor


def test_touched_weights_are_not_captured_unchecked(case, monkeypatch):
    monkeypatch.setattr(preparation, "is_capturing", lambda tensor: True)
    case.check(case.w)
    case.load(7)
    with pytest.raises(RuntimeError, match="during graph capture; call moe_process_weights"):
        case.run(case.w)


@pytest.mark.gpu
def test_prepared_weights_are_captured_and_reloaded_ones_are_not(device, make_experts, make_tokens, moe_kernel):
    moe_kernel(run=lambda _, x, w, **call: x * w.factor, weight_preprocessor=shuffle)
    with torch.inference_mode():
        plan, w = plan_for(), make_experts(device=device, module=True)
        x, logits = make_tokens(w)
        tk.moe_process_weights(plan, w)
        args = plan, x, w, None, *logits.topk(2)
        tk.moe_apply(*args)
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            result = tk.moe_apply(*args)
        graph.replay()
        assert torch.equal(result, 4 * x)
        w.w2_weight.data.mul_(4)
        with torch.cuda.graph(torch.cuda.CUDAGraph()), pytest.raises(RuntimeError, match="during graph capture"):
            tk.moe_apply(plan, x + 1, *args[2:])
        with pytest.raises(ValueError, match="has changed"):
            tk.moe_apply(*args)


@pytest.mark.parametrize("part", [{"names": NAMES[:1]}, {"experts": slice(0, 7)}])
def test_a_partial_reload_is_refused_until_it_is_complete(case, part):
    case.load(7, **part)
    with pytest.raises(ValueError, match=r"w\.w13_weight has changed .* still in that kernel's layout"):
        tk.moe_process_weights(case.plan, case.w)
    case.load(7)
    tk.moe_process_weights(case.plan, case.w)
    case.check(case.w, 7)


def test_prepared_weights_serve_no_other_kernel_until_reloaded(case, make_experts, device):
    other = plan_for(solution="reference")
    for use in lambda: case.run(case.w, other), lambda: tk.moe_process_weights(other, case.w):
        with pytest.raises(ValueError, match="apply_kernel_name is 'spy', but this call needs 'torch_moe_apply'"):
            use()
    case.load(3)
    tk.moe_process_weights(other, case.w)
    assert case.w.w2_weight_bias is None  # the preprocessor's, not the checkpoint's
    assert_close(case.run(case.w, other), case.run(make_experts(device=device, seed=3), other))
    with pytest.raises(ValueError, match=r"spy needs its weights prepared; call moe_process_weights"):
        case.run(case.w)


def test_tensors_of_a_prepared_layer_are_not_prepared_again_for_another(case):
    tied = SimpleNamespace(top_k=2, **{name: getattr(case.w, name) for name in NAMES})
    with pytest.raises(ValueError, match="belongs to another layer, which has prepared it for spy"):
        tk.moe_process_weights(case.plan, tied)
    case.check(case.w)


def test_a_setting_cannot_change_under_prepared_weights(case):
    case.check(case.w)
    case.w.swiglu_beta = 1.0
    for use in lambda: case.run(case.w), lambda: tk.moe_process_weights(case.plan, case.w):
        with pytest.raises(ValueError, match=r"swiglu_beta=None, which is now 1\.0"):
            use()


@pytest.mark.parametrize("case", ["module"], indirect=True)
def test_torch_compile_carries_what_the_preprocessor_added(case, make_tokens):
    w = copy.deepcopy(case.w)
    x, logits = make_tokens(w)
    args = x, w, None, *logits.topk(2)
    compiled = torch.compile(lambda *args: tk.moe_apply(case.plan, *args), fullgraph=True, backend="eager")
    assert torch.equal(compiled(*args), tk.moe_apply(case.plan, *args))


@pytest.mark.parametrize("is_half_done", [False, True])
def test_a_preprocessor_that_fails(make_experts, make_tokens, moe_kernel, is_half_done):
    attempts = []

    def flaky(plan, w):
        attempts.append(w)
        if len(attempts) > 1:
            return shuffle(plan, w)
        if is_half_done:
            w.w13_weight = w.w13_weight.roll(1, 1)
        raise MemoryError("no room")

    moe_kernel(run=unshuffled, weight_preprocessor=flaky)
    plan, w, fresh = plan_for(), make_experts(), make_experts()
    x, logits = make_tokens(w)
    with pytest.raises(MemoryError):
        tk.moe_process_weights(plan, w)
    with pytest.raises(ValueError, match="half way .MemoryError: no room" if is_half_done else "needs its weights"):
        tk.moe_apply(plan, x, w, logits)
    if is_half_done:
        with pytest.raises(ValueError, match="half way"):
            tk.moe_process_weights(plan, w)
        w.w13_weight.copy_(fresh.w13_weight)
    tk.moe_process_weights(plan, w)
    assert_close(tk.moe_apply(plan, x, w, logits), tk.moe_apply(plan_for(solution="reference"), x, fresh, logits))


def test_a_preprocessor_may_free_and_reshape(make_experts, make_tokens, moe_kernel):
    def repack(plan, w):
        w.packed, w.w2_weight = w.w13_weight.flatten(), w.w2_weight.view(torch.int32).flatten(1)
        del w.w13_weight

    calls = moe_kernel(run=lambda _, x, **call: x, weight_preprocessor=repack)
    plan, w = plan_for("mxfp4"), make_experts("mxfp4")
    x, logits = make_tokens(w)
    for _ in range(2):
        tk.moe_process_weights(plan, w)
        tk.moe_apply(plan, x, w, logits)
    assert len(calls) == 2 and w.w2_weight.shape == (8, 256)
    w.packed = w.packed.to("meta")
    with pytest.raises(ValueError, match=r"w\.packed is on meta but x is on cpu"):
        tk.moe_apply(plan, x, w, logits)


@pytest.mark.parametrize("processed", [False, True])
@pytest.mark.parametrize("module", [False, True])
def test_kernels_get_uint8_codes_and_contiguous_rows(make_experts, make_tokens, moe_kernel, module, processed):
    calls, plan = moe_kernel(), plan_for("mxfp4")
    w, plain = (make_experts("mxfp4", bias=True, module=module) for _ in range(2))
    odd = {
        "w13_weight": plain.w13_weight.mT.contiguous().mT.view(torch.float4_e2m1fn_x2),
        "w2_weight_scale": plain.w2_weight_scale.view(torch.float8_e8m0fnu),
        "w2_weight_bias": plain.w2_weight_bias.detach().T.contiguous().T,
    }
    for name, tensor in odd.items():
        setattr(w, name, torch.nn.Parameter(tensor, requires_grad=False) if module else tensor)
    (x, logits), bias = make_tokens(w), w.w2_weight_bias
    if processed:
        tk.moe_process_weights(plan, w)
    assert torch.equal(tk.moe_apply(plan, x, w, logits), tk.moe_apply(plan, x, plain, logits))
    given = [getattr(calls[0]["w"], name) for name in odd]
    assert [(t.dtype, t.stride(-1)) for t in given] == [(torch.uint8, 1), (torch.uint8, 1), (torch.float32, 1)]
    # A loader can still copy into them.
    assert [getattr(w, name).dtype for name in odd] == [tensor.dtype for tensor in odd.values()]
    assert (w.w2_weight_bias.stride(-1) == 1) == processed and (w.w2_weight_bias is bias) == (module or not processed)


@pytest.mark.parametrize(
    ("kind", "stored", "settings", "ispp"),
    [
        ("mxfp4", 96, {"intermediate_size": 144, "tp_size": 2}, 72),
        ("mxfp4", 128, {"intermediate_size": 72}, 128),
        ("nvfp4", 48, {"intermediate_size": None, "hidden_size": None, "num_experts": None}, None),
        ("fp8", 160, {}, 160),
        ("fp8", 160, {"w13_input_layout": "interleaved", "w13_weight_scale_inv": torch.ones(8, 3, 1)}, None),
    ],
)
def test_sizes_that_checkpoints_have(make_experts, kind, stored, settings, ispp):
    w = make_experts(kind, intermediate_size=stored)
    vars(w).update(settings)
    tk.moe_process_weights(plan_for(kind, ispp=ispp), w)
    assert (layer_of(w).experts, layer_of(w).hidden, layer_of(w).inner) == (8, 64, stored)
