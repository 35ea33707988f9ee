"""Code that the lessons share: fake services, rules, bounded waits and edge-case inputs."""
