"""The two built-in tables of rules."""

from twinspec.optim._rules import GroupRules, Rule

AUTO_RULES = GroupRules(
    [
        Rule("{*norm*,ln,ln#,ln_*,*_ln,bn,bn#,bn_*}.{weight,bias,scale,gamma,beta,g,b}$", "norm"),
        Rule("{*norm*,ln#,ln_*}$", "norm", ndim=1),
        Rule("{weight,scale,gamma}$", "norm", ndim=1),
        Rule("{bias,*_bias,bias_ih*,bias_hh*}$", "bias"),
        Rule("{*attn*,*attention*,mha,q_proj,k_proj,v_proj,o_proj,qkv*}", "attn"),
        Rule(
            "{head,*_head,heads,classifier,pooler,score,logits*,unembed*}", "head", within="shared"
        ),
        Rule("^{fc,output,out}", "head", within="shared"),
        Rule("{*embed*,emb,*_emb,wte,wpe,shared,*_token}", "embedding"),
        Rule("{*mlp*,ff,ffn,*feed_forward*,*feedforward*,*expert*,*moe*,intermediate}", "mlp"),
        Rule("{*dense*,linear*,fc*,w#,up,down,gate,*proj*}", "mlp"),
    ],
    order=("embedding", "attn", "mlp", "norm", "bias", "head", "other"),
    no_decay=("norm", "bias"),
    ignore_case=True,
    allow_unused=True,
)
"""The default rules, which fit the usual names in transformers. Norms and biases get no decay."""

_SLAB = "^core.slabs.slab#"
_IN_A_SLAB = {
    "bank.params.slab#_scan_{w,b}$": "scan",
    "bank.params.slab#_bpwg_{w,b}$": "gating",
    "bank.params.slab#_{readout,readout_h,readout_c,col_read,out}_{w,b}$": "readout",
    "bank.params.slab#_{qku,h,v,c}_{w,b}$": "projection",
    "bank.params.slab#_*_{w,b}$": "bank_other",
    "vattn.{gq,gk}$": "vattn_gqk",
    "vattn.*": "vattn",
    "xmem.*": "xmem",
    "dsl.*": "dsl",
    "rmu.norm_proj.*": "norm",
    "{rmu,mix}.*": "conv",
    "state_predictor.*": "predictor",
    "surprise_gain$": "predictor",
    "*": "slab_other",
}
_SLAB_ORDER = (
    *("norm", "scan", "gating", "projection", "conv", "vattn_gqk", "vattn", "xmem", "dsl"),
    *("readout", "predictor", "bank_other", "slab_other"),
)
_CONTAINER_HEADS = ("alpha", "slab_gate", "neuron_gate", "tau_sa1", "tau_sa2", "tau_sa3")
_SHARED = {
    "core_in_proj.**.{norm_in,norm_content,norm_context}": "input_norm",
    "core_in_proj.**.content_proj": "input_content",
    "core_in_proj.**.kan": "input_kan",
    "core_in_proj.**.ctx_dw": "input_ctx_dw",
    "core_in_proj.**.ctx_pw": "input_ctx_pw",
    "core_in_proj.*": "input_other",
    "core.xmem_decay_logits$": "xmem_decay",
    "core_out_proj.*": "core_out_proj",
    "decoder.embedding.*": "decoder_embedding",
    "decoder.emb_proj.*": "decoder_emb_proj",
    "decoder.norm.*": "decoder_norm",
    "decoder.*": "decoder_other",
    "container.route_layers.#.*": "container_layer_{n+1}",
    "container.route_skip_heads.#.*": "container_layer_skip_{n+1}",
    **{f"container.{head}_head.*": f"container_{head}" for head in _CONTAINER_HEADS},
    "container.state_proj.*": "container_state_frozen",
    "container.*": "container_other",
    "*": "misc",
}

SLAB_RULES = GroupRules(
    [
        *(Rule(f"{_SLAB}.{pattern}", role) for pattern, role in _IN_A_SLAB.items()),
        *(Rule(f"^{pattern}", role) for pattern, role in _SHARED.items()),
    ],
    slab=f"{_SLAB}.*",
    order=_SLAB_ORDER,
    no_decay=("vattn_gqk",),
    allow_unused=True,
)
"""The rules for the slab architecture, with names such as `core.slabs.slab1.vattn.gq`."""
