pytest_plugins = ["pytester", "ramp_study.suite.plugin"]
