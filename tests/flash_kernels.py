"""What stands in for the kernels of flash attention without a GPU, under transformers' own dispatch."""

from itertools import pairwise

import torch
from transformers import modeling_flash_attention_utils as flash


def whole_rows(q, k, v, softmax_scale=None, causal=False, **_):
    heads_first = (part.transpose(-2, -3) for part in (q, k, v))
    attend = torch.nn.functional.scaled_dot_product_attention
    return attend(*heads_first, is_causal=causal, scale=softmax_scale).transpose(-2, -3)


def pieces(q, k, v, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k, softmax_scale=None, causal=False):
    assert cu_seqlens_q.dtype == torch.int32
    assert torch.equal(cu_seqlens_q, cu_seqlens_k)
    assert cu_seqlens_q.diff().max() <= min(max_seqlen_q, max_seqlen_k)
    spans = [slice(*ends) for ends in pairwise(cu_seqlens_q.tolist()) if ends[0] < ends[1]]
    return torch.cat([whole_rows(q[span], k[span], v[span], softmax_scale, causal) for span in spans])


def use_kernels(monkeypatch):
    monkeypatch.setattr(
        flash, "_lazy_imports", lambda *_, **__: (whole_rows, pieces, None, flash._pad_input, flash._unpad_input)
    )
    monkeypatch.setattr(flash, "_loaded_implementation", None)
    monkeypatch.setattr("transformers.integrations.flash_attention.get_target_dtype", lambda *_: None)
