from django.db import models


class Order(models.Model):
    id = models.BigAutoField(primary_key=True)
    total = models.IntegerField()

    class Meta:
        db_table = "orders"
