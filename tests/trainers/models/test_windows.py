from squall.trainers.models.windows import compute_window_boxes


def test_windows_cover_the_image_and_end_at_the_border():
    assert len(compute_window_boxes((1024, 1024), 512)) == 9
    boxes = compute_window_boxes((1080, 1920), 1024)
    assert len(boxes) == 6 and boxes[-1] == (slice(56, 1080), slice(896, 1920))
    assert compute_window_boxes((20, 30), 64) == [(slice(0, 20), slice(0, 30))]
