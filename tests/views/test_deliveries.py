from retrylab.views.deliveries import deliveries


def test_deliveries_ends_killed_span_at_kill_time_and_labels_redelivery():
    spans = [
        {"by": "one", "job": "a", "from": 1},
        {"by": "two", "job": "b", "from": 0, "to": 4},
        {"by": "two", "job": "a", "from": 4, "to": 5},
    ]
    axes = deliveries("Title", spans, killed_at=3).ax
    assert [(bar.get_x(), bar.get_width()) for bar in axes.patches] == [(1, 2), (0, 4), (4, 1)]
    assert axes.get_legend_handles_labels()[1] == ["killed", "done", "redone"]


def test_deliveries_shows_pending_job_until_redelivery_and_counts_unread_jobs():
    spans = [
        {"by": "one", "job": "a", "from": 1},
        {"by": "two", "job": "b", "from": 0, "to": 4},
        {"by": "two", "job": "a", "from": 5, "to": 6},
    ]
    lanes, waiting = deliveries("Title", spans, killed_at=3, jobs=3).axes
    assert (lanes.patches[-1].get_x(), lanes.patches[-1].get_width()) == (3, 2)

    def get_queue_depths(now):
        layers = [layer.get_paths()[0] for layer in waiting.collections]
        return [sum(layer.contains_point((now, n + 0.5)) for n in range(4)) for layer in layers]

    assert [get_queue_depths(now) for now in (0.5, 2, 4, 8)] == [[2, 0], [1, 0], [1, 1], [1, 0]]
