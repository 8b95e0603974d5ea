"""SGLang's scheduler and model on a CPU, with the routes that it takes on a GPU."""

import array
import itertools
import os
import pkgutil
import sys

import sglang.srt.models
import torch
from tiny_models import VOCABULARY

# SGLang would import every model that it has.
os.environ["SGLANG_DISABLED_MODEL_ARCHS"] = ",".join(
    module.name
    for module in pkgutil.iter_modules(sglang.srt.models.__path__)
    if not module.name.startswith("qwen3_5")
)

from sglang.kernels.ops.speculative import spec_tree
from sglang.srt.arg_groups import mamba_hook
from sglang.srt.layers.attention import hybrid_linear_attn_backend
from sglang.srt.managers.io_struct import TokenizedGenerateReqInput
from sglang.srt.managers.scheduler import PortArgs, Scheduler, ServerArgs, SpawnRanks, publish
from sglang.srt.mem_cache.kv_cache_configurator import KVCacheConfigurator
from sglang.srt.models import qwen3_5
from sglang.srt.runtime_context import get_parallel, reset_context
from sglang.srt.sampling.sampling_params import SamplingParams

_ids = map(str, itertools.count())


def _take_the_routes_of_a_gpu():
    """For good, so each scheduler needs a process of its own."""
    os.environ["SGLANG_MAMBA_CONV_DTYPE"] = "float32"
    os.environ["SGLANG_UNIFIED_RADIX_TREE_CORE_BACKEND"] = "python"
    mamba_hook._platform_supports_mamba_cache_extra_buffer = lambda: True
    qwen3_5._gdn_decode_fused_proj_conv = True
    hybrid_linear_attn_backend._REPLAY_USE_PTX = False
    torch.Tensor.pin_memory = lambda tensor: tensor
    torch._dynamo.config.disable = True
    # For an XPU, SGLang has Triton kernels in place of its CUDA ones.
    spec_tree._is_xpu = True
    torch.Tensor.is_xpu = property(lambda _: "sglang" in sys._getframe(1).f_code.co_filename)
    # Triton's interpreter is slow on a program for each token.
    qwen3_5.fused_qkvzba_split_reshape_cat_contiguous = qwen3_5.qwen3_5_gdn_prefill_projection_views
    qwen3_5.fused_sigmoid_mul = lambda x, gate, **_: x * gate.reshape(x.shape).sigmoid()
    qwen3_5.RMSNormGated.forward = qwen3_5.RMSNormGated.forward_native


def start(folder, store, records=False, **options):
    """Its ranks meet in the file `store`, and its other sockets are files too.

    With `records`, drafts keep those in place of states, as chains do by default on a GPU.
    """
    reset_context()  # of what the test kit may have left
    get_parallel()._overrides.clear()
    _take_the_routes_of_a_gpu()
    KVCacheConfigurator._linear_lossless_verify_enabled = lambda _: records
    os.environ["SGLANG_DISTRIBUTED_INIT_METHOD_OVERRIDE"] = f"file://{store}"
    defaults = {
        "device": "cpu",
        "dtype": "float32",
        "host": "127.0.0.1",
        "nccl_port": 1,  # unused
        "watchdog_timeout": 1e6,  # it would signal the parent process
        "skip_tokenizer_init": True,
        "attention_backend": "torch_native",
        "sampling_backend": "pytorch",
        "grammar_backend": "none",
        "disable_cuda_graph": True,
        "disable_overlap_schedule": True,
        "max_total_tokens": 2048,
        "max_running_requests": 4,
        "max_mamba_cache_size": 32,
        "mem_fraction_static": 0.5,
        "chunked_prefill_size": 256,
    }
    arguments = ServerArgs(model_path=folder, **defaults | options)
    publish(arguments, role="scheduler", ranks=SpawnRanks(world_rank=0, dp_rank=None, gpu_id=0))
    return Scheduler(arguments, PortArgs.init_new(arguments))


@torch.no_grad()
def generate(scheduler, prompts, new_tokens):
    """The finished requests."""
    for prompt in prompts:
        sampling = SamplingParams(temperature=0, max_new_tokens=new_tokens, ignore_eos=True)
        sampling.normalize(None)
        request = TokenizedGenerateReqInput(
            rid=next(_ids),
            input_ids=array.array("q", prompt),
            sampling_params=sampling,
            return_logprob=True,
            logprob_start_len=-1,
            top_logprobs_num=0,
            token_ids_logprob=list(range(VOCABULARY)),
            stream=False,
            **dict.fromkeys(("input_text", "input_embeds", "mm_inputs", "token_type_ids")),
        )
        scheduler.handle_generate_request(request)
    requests = list(scheduler.waiting_queue)
    while not all(request.finished() for request in requests):
        plan = scheduler.get_next_batch_to_run(scheduler.running_batch, scheduler.last_batch)
        scheduler.running_batch, batch = plan.running_batch, plan.batch_to_run
        scheduler.process_batch_result(batch, scheduler.run_batch(batch))
        scheduler.last_batch = batch
    return requests
