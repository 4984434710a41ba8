def pytest_terminal_summary(terminalreporter, config):
    """Show each benchmark in ticks a second, which its times alone do not give."""
    for found in config._benchmarksession.benchmarks:
        more = "".join(f", {value} {name}" for name, value in found.extra_info.items() if name != "ticks")
        terminalreporter.write_line(
            f"{found.name:50} {found.extra_info['ticks'] / found.stats.median:>12,.0f} ticks/s{more}"
        )
