def test_right_ports_pass_and_real_and_planted_faults_are_placed(run_quick):
    """`make test-slow` installs the older transformers that this needs."""
    results, _ = run_quick("real_ports")
    assert {name: (result["verdict"], result["place"]) for name, result in results.items()} == {
        "Llama, float32, no names": ("agree", ""),
        "Llama, wrong epsilon, bfloat16": ("differ", "layers.1.input_layernorm"),
        "Llama, rope_theta=500000": ("differ", "layers.0.self_attn"),
        "Llama, edited, sine and cosine": ("differ", "layers.0.self_attn"),
        "AdamW, float32": ("agree", ""),
        "NAdam, float32": ("differ", "step 1"),
    }
    assert results["Llama, edited, sine and cosine"]["is_placed"]
