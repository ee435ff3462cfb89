from django.db import migrations, models


class Migration(migrations.Migration):
    dependencies = [
        ("limits", "0002_count_grants"),
    ]

    operations = [
        migrations.AddField(
            model_name="limit",
            name="job",
            field=models.CharField(
                blank=True,
                db_default="",
                default="",
                help_text="Only this job, with its dispatches. A * matches any text. Leave empty for every job.",
                max_length=500,
            ),
        ),
        migrations.AddField(
            model_name="limit",
            name="namespace",
            field=models.CharField(
                blank=True,
                db_default="",
                default="",
                help_text="Only work in this namespace. A * matches any text. Leave empty for every namespace.",
                max_length=500,
            ),
        ),
        migrations.AddField(
            model_name="limit",
            name="order",
            field=models.CharField(
                choices=[
                    ("oldest", "Oldest: first come, first served"),
                    ("priority", "Priority: the highest priority first, and then the oldest"),
                    (
                        "fair",
                        "Fair: the namespace that holds the fewest slots first, then priority, and then the oldest",
                    ),
                ],
                db_default="oldest",
                default="oldest",
                help_text="Who gets a slot that is freed. Of two limits' orders, the one lower in this list wins.",
                max_length=16,
            ),
        ),
        migrations.AddField(
            model_name="ticket",
            name="asked_priority",
            field=models.IntegerField(null=True),
        ),
        migrations.AddField(
            model_name="ticket",
            name="freed_until",
            field=models.FloatField(null=True),
        ),
        migrations.AddField(
            model_name="ticket",
            name="gives_up_at",
            field=models.FloatField(null=True),
        ),
        migrations.AddField(
            model_name="ticket",
            name="job",
            field=models.TextField(db_default="", default=""),
        ),
        migrations.AddField(
            model_name="ticket",
            name="namespace",
            field=models.TextField(db_default="", default=""),
        ),
        migrations.AddField(
            model_name="ticket",
            name="priority",
            field=models.IntegerField(db_default=0, default=0),
        ),
        migrations.AlterField(
            model_name="limit",
            name="kind",
            field=models.CharField(
                choices=[
                    ("starting", "Starting: from the grant until the main tasks run, so downloads and image pulls"),
                    ("active", "Active: from the grant until the work ends"),
                ],
                help_text="What is counted. A <code>whywait run</code> is starting only until it is spawned, unless it has <code>--ready</code>.",
                max_length=16,
            ),
        ),
        migrations.AlterField(
            model_name="limit",
            name="mode",
            field=models.CharField(
                choices=[
                    ("enforce", "Enforce: work that asks the gate waits in line for a slot"),
                    ("watch", "Watch: only show it and alert on it"),
                ],
                default="enforce",
                help_text="Only work that asks the gate is held, or counted against an enforced limit. To pause a limit, choose watch.",
                max_length=16,
            ),
        ),
        migrations.AlterField(
            model_name="limit",
            name="per",
            field=models.CharField(
                choices=[
                    ("node", "Node: each node has this many slots"),
                    ("pool", "Pool: the nodes of each pool share this many slots"),
                    ("source", "Source: all its work shares this many slots"),
                    ("namespace", "Namespace: each namespace has this many slots"),
                    ("job", "Job: each job has this many slots, which its dispatches share"),
                ],
                help_text="Who shares the slots.",
                max_length=16,
            ),
        ),
        migrations.AddIndex(
            model_name="ticket",
            index=models.Index(fields=["source", "stage", "namespace", "job"], name="ticket_job"),
        ),
        migrations.AddField(
            model_name="ticket",
            name="never_asked",
            field=models.BooleanField(db_default=False, default=False),
        ),
    ]
