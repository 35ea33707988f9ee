from django.contrib.auth.models import AbstractUser
from django.db import models
from django.db.models.signals import post_save
from django.dispatch import receiver

saved_keys = []


class Customer(AbstractUser):
    pass


class Order(models.Model):
    key = models.TextField()


@receiver(post_save, weak=False)
def record_saved_key(instance, **kwargs):
    saved_keys.append(instance.key)
