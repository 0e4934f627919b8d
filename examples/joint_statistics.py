"""Two firms learn the statistics of their combined payrolls. Neither sees the other's rows, and carole sees none."""

import numpy as np

import moose_py as pm

alice, bob, carole = (pm.host_placement(name) for name in ("alice", "bob", "carole"))
rep = pm.replicated_placement("rep", [alice, bob, carole])
fixed = pm.fixed(40, 24)


@pm.computation
def statistics():
    tables = [pm.load("payroll", dtype=fixed, placement=owner) for owner in (alice, bob)]
    with rep:
        years, salary = pm.concatenate(tables).T
        results = {
            "mean": pm.mean(salary),
            "deviation": pm.std(salary),
            "median": pm.median(salary),
            "correlation": pm.mean(pm.layer_norm(years, epsilon=0) * pm.layer_norm(salary, epsilon=0)),
            "above 60000": pm.sum(pm.cast(salary > 60_000, pm.int64)),
        }
    with alice:
        outputs = [pm.output(name, value) for name, value in results.items()]
    with bob:
        return outputs + [pm.save(name, value) for name, value in results.items()]


def made_up_payroll(rows, seed):
    rng = np.random.default_rng(seed)
    years = rng.integers(0, 35, rows)
    return np.column_stack([years, np.round(38_000 + 900 * years + rng.lognormal(9, 0.6, rows))])


TABLES = {"alice": made_up_payroll(140, 1), "bob": made_up_payroll(85, 2)}


def main():
    storage = {owner: {"payroll": table} for owner, table in TABLES.items()}
    result = pm.LocalMooseRuntime([alice, bob, carole], storage).run(statistics)
    for name, value in result.outputs.items():
        print(f"{name:<12}{value:>12.4f}")
    return result


if __name__ == "__main__":
    main()
