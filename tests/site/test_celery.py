from dashboard.site.celery import EmbeddedPool


def test_a_task_that_arrives_after_the_pool_has_stopped_is_dropped():
    pool, ran = EmbeddedPool(1), []
    pool.start()
    pool.apply_async(ran.append, ["before"], callback=lambda _: None)
    pool.stop()
    pool.apply_async(ran.append, ["after"], callback=lambda _: None)
    assert ran == ["before"]
