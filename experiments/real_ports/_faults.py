"""Ordinary porting mistakes, each in one line of a port's source."""

from experiments._editing import Fault

_CUT = "jax.lax.stop_gradient"
# fmt: off
_DEVELOPMENT = [
    Fault("Bert", "no token types", "FlaxBertEmbeddings", " + token_type_embeddings", ""),
    Fault("Bert", "positions from 1", "FlaxBertEmbeddings", 'position_ids.astype("i4")', "position_ids + 1"),
    Fault("Bert", "no residual", "FlaxBertSelfOutput", " + input_tensor", ""),
    Fault("Bert", "inverted mask", "FlaxBertSelfAttention", "attention_mask > 0", "attention_mask < 1"),
    Fault("Bert", "pools the last token", "FlaxBertPooler", "[:, 0]", "[:, -1]"),
    Fault("Bert", "residual cut", "FlaxBertOutput", "+ attention_output", f"+ {_CUT}(attention_output)"),
    Fault("GPT2", "k before q", "FlaxGPT2Attention", "query, key, value = jnp", "key, query, value = jnp"),
    Fault("GPT2", "heads first", "FlaxGPT2Attention", "...khd->...qhd", "...khd->...qdh"),
    Fault("GPT2", "no activation", "FlaxGPT2MLP", "self.act(hidden_states)", "hidden_states"),
    Fault("GPT2", "residual after the norm", "FlaxGPT2Block", "= residual + feed", "= hidden_states + feed"),
    Fault("Llama", "gate and up", "FlaxLlamaMLP", "up_proj_states * gate", "up_proj_states + gate"),
    Fault("Llama", "sum for mean", "FlaxLlamaRMSNorm", "variance.mean(", "variance.sum("),
    Fault("Llama", "sine and cosine", "FlaxLlamaRotaryEmbedding", "sin_pos, cos_pos = ", "cos_pos, sin_pos = "),
    Fault("Llama", "rotation's sign", "rotate_half", "(-tensor[", "(tensor["),
    Fault("Llama", "variance cut", "FlaxLlamaRMSNorm", "jnp.power(variance, 2)", f"{_CUT}(variance**2)"),
    Fault("ViT", "class token last", "FlaxViTEmbeddings", "(cls_tokens, embeddings)", "(embeddings, cls_tokens)"),
    Fault("ViT", "patches by column", "FlaxViTPatchEmbeddings", "reshape(embeddings,", "reshape(embeddings.swapaxes(1, 2),"),
    Fault("ViT", "norm of the wrong tensor", "FlaxViTLayer", "after(attention_output)", "after(hidden_states)"),
    Fault("T5", "scaled scores", "FlaxT5Attention", "*= jnp.sqrt(query_states.shape[-1])", "*= 1"),
    Fault("T5", "distance reversed", "FlaxT5Attention", "memory_position - context_position", "context_position - memory_position"),
    Fault("T5", "epsilon outside the root", "FlaxT5LayerNorm", "(variance + self.eps)", "(variance) + self.eps"),
    Fault("Whisper", "tanh GELU", "FlaxWhisperEncoder", "(hidden_states), approximate=False", "(hidden_states)"),
    Fault("Whisper", "no positions", "FlaxWhisperEncoder", "hidden_states + embed_positions", "hidden_states"),
    Fault("CLIP", "scale not exponentiated", "FlaxCLIPModule", "jnp.exp(self.logit_scale)", "1 * self.logit_scale"),
    Fault("CLIP", "norm over the batch", "FlaxCLIPModule", "norm(text_embeds, axis=-1", "norm(text_embeds, axis=0"),
    Fault("ResNet", "no last activation", "FlaxResNetBottleNeckLayer", "self.activation_func(hidden_state)", "hidden_state"),
    Fault("ResNet", "shortcut subtracted", "FlaxResNetBottleNeckLayer", "+= residual", "-= residual"),
    Fault("Scanned", "epsilon", "_norm", "1e-5", "1e-6"),
    Fault("Scanned", "unbiased variance", "_norm", "jnp.mean(centred**2, -1, keepdims=True)", "x.var(-1, ddof=1, keepdims=True)"),
    Fault("Scanned", "scaled by the width", "_attend", "q.shape[-1]", "x.shape[-1]"),
    Fault("Scanned", "sees one ahead", "_attend", "len(x), dtype", "len(x), k=1, dtype"),
    Fault("Scanned", "softmax over queries", "_attend", "axis=-1", "axis=-2"),
    Fault("Scanned", "heads split wrongly", "_attend", "len(x), heads, -1)", "len(x), -1, heads).swapaxes(1, 2)"),
    Fault("Scanned", "exact GELU", "_block", "approximate=True", "approximate=False"),
    Fault("Scanned", "mean cut", "_norm", "x.mean(-1, keepdims=True)", f"{_CUT}(x.mean(-1, keepdims=True))"),
    Fault("Scanned", "gradient halved", "_attend", '", shares, v)', f'", shares, (v + {_CUT}(v)) / 2)'),
]
_HELD_OUT = [
    Fault("Bert", "sigmoid in the pooler", "FlaxBertPooler", "nn.tanh(", "nn.sigmoid("),
    Fault("Mistral", "activation on the wrong branch", "FlaxMistralMLP", "= self.up_proj(hidden_states)", "= self.act(self.up_proj(hidden_states))"),
    Fault("Mistral", "no causal mask", "FlaxMistralAttention", "combine_masks(attention_mask, causal_mask)", "combine_masks(attention_mask)"),
    Fault("Mistral", "queries not rotated", "FlaxMistralAttention", "key_states, query_states = self.rotary_emb(key_states, query_states, position_ids)", "key_states, _ = self.rotary_emb(key_states, query_states, position_ids)"),
    Fault("Mistral", "heads merged wrongly", "FlaxMistralAttention", "hidden_states.reshape(hidden_states.shape[:2] + (self.hidden_size,))", "hidden_states.swapaxes(1, 2).reshape(hidden_states.shape[:2] + (self.hidden_size,))"),
    Fault("ViT", "weights transposed", "FlaxViTSelfAttention", "...hqk,...khd", "...hkq,...khd"),
    Fault("ViT", "attention weights cut", "FlaxViTSelfAttention", '", attn_weights, value', f'", {_CUT}(attn_weights), value'),
    Fault("CLIP", "mean pooling", "FlaxCLIPVisionTransformer", "last_hidden_state[:, 0, :]", "last_hidden_state.mean(1)"),
    Fault("T5", "queries not normalised", "FlaxT5LayerCrossAttention", "            normed_hidden_states,", "            hidden_states + 0 * normed_hidden_states,"),
    Fault("Whisper", "scaled embeddings", "FlaxWhisperDecoder", "input_embeds + position_embeds", "input_embeds * self.config.d_model**0.5 + position_embeds"),
    Fault("ResNet", "leaky ReLU", "FlaxResNetConvLayer", "self.activation_func(hidden_state)", "nn.leaky_relu(hidden_state)"),
    Fault("Scanned", "gain plus one", "_norm", "scaled * gain", "scaled * (1 + gain)"),
    Fault("Scanned", "mask transposed", "_attend", "where(visible,", "where(visible.T,"),
    Fault("Scanned", "positions reversed", "logits", "places[: len(tokens)]", "places[-len(tokens) :]"),
    Fault("Scanned", "second residual lost", "_block", "return x + _dense", "return _dense"),
    Fault("Scanned", "keys cut", "_attend", '", q, k)', f'", q, {_CUT}(k))'),
]
# fmt: on
FAULTS = [*_DEVELOPMENT, *(fault._replace(held_out=True) for fault in _HELD_OUT)]
