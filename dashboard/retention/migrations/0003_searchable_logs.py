from django.db import migrations, models


class Migration(migrations.Migration):
    dependencies = [("retention", "0002_rename_models")]
    operations = [
        migrations.AddField("tail", "searchable", models.TextField(blank=True, null=True)),
        migrations.AddIndex("failurerecord", models.Index(fields=["namespace", "failed_at"], name="failure_namespace")),
    ]
