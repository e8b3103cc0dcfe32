"""Prints and plots the results."""

from typing import Any

from matplotlib.figure import Figure

from experiments._run import print_table
from experiments._trainer import print_recall
from experiments.recall._facts import FACTS


def print_results(results: dict[str, Any]) -> None:
    print_recall(results)
    metrics = (
        {f"{n} facts": x for n, x in ({FACTS: results} | results["by_facts"]).items()}
        | results["by_wording"]
        | results["by_source_wording"]
        | {f"answers of {n} tokens": x for n, x in results["by_answer_tokens"].items()}
        | {"prose": results["prose"]}
    )
    rows = [
        (
            name,
            *(f"{x['exact_match'][kind]:.3f}" for kind in ("correct", "wrong")),
            f"{x['nll']['correct']:.3f}",
            *(
                f"{x['in_context'][m]:.3f}" if x["in_context"] else ""
                for m in ("exact_match", "nll")
            ),
        )
        for name, x in metrics.items()
    ]
    header = "", "memory: exact", "wrong memory", "NLL", "context: exact", "NLL"
    title = f"Exact match on unseen questions and sources: {results['reworded_sources']:.3f}"
    print_table(title, header, rows)
    print(
        f"Questions about an absent name that get another's answer: {results['unknown_names']:.3f}"
    )
    perplexity = results["perplexity"]
    print_table("Perplexity", list(perplexity), [[f"{x:.2f}" for x in perplexity.values()]])
    if policy := results.get("mixed_policy"):
        rows = [
            (x, f"{policy['actions'][x]:.3f}", f"{y:.3f}")
            for x, y in policy["fixed_regret"].items()
        ]
        rows.append(("the policy", "", f"{policy['regret']:.3f}"))
        print_table("Related and unrelated questions", ("action", "taken", "regret"), rows)


def plot_results(results: dict[str, Any]) -> Figure:
    figure = Figure(figsize=(13, 3.6), layout="constrained")
    sizes, wordings = figure.subplots(1, 2)
    by_facts = {FACTS: results} | results["by_facts"]
    for kind in "correct", "empty", "wrong":
        sizes.semilogx(
            list(by_facts),
            [x["exact_match"][kind] for x in by_facts.values()],
            "o-",
            base=2,
            label=f"{kind} memory",
        )
    seen = {size: x["in_context"]["exact_match"] for size, x in by_facts.items() if x["in_context"]}
    sizes.plot(list(seen), list(seen.values()), "k:", label="source in context")
    sizes.set(xlabel="facts in the source", ylabel="exact match")
    sizes.legend()
    by_wording = results["by_source_wording"]
    wordings.barh(
        range(len(by_wording)), [x["exact_match"]["correct"] for x in by_wording.values()]
    )
    wordings.set_yticks(range(len(by_wording)), [x[:64] for x in by_wording], parse_math=False)
    wordings.set(xlabel="exact match, by the wording of the source", xlim=(0, 1))
    wordings.invert_yaxis()
    return figure
