"""Prints each topic's committed records as [key, value], in GraphQL's spelling.

Usage: avro_records.py BROKER REGISTRY_URL USER:PASSWORD TOPIC...
"""

import calendar
import json
import sys
from datetime import datetime

from confluent_kafka import OFFSET_BEGINNING, Consumer, KafkaError, TopicPartition
from confluent_kafka.schema_registry import SchemaRegistryClient
from confluent_kafka.schema_registry.avro import AvroDeserializer
from confluent_kafka.serialization import MessageField, SerializationContext


def spell(value: bytes | datetime) -> str:
    if isinstance(value, bytes):
        return "0x" + value.hex()
    return str(calendar.timegm(value.utctimetuple()) * 10**6 + value.microsecond)


broker, url, login, *topics = sys.argv[1:]
decode = AvroDeserializer(SchemaRegistryClient({"url": url, "basic.auth.user.info": login}))
consumer = Consumer(
    {
        "bootstrap.servers": broker,
        "group.id": "avro-records",
        "enable.auto.commit": False,
        "enable.partition.eof": True,
        "isolation.level": "read_committed",
        "fetch.wait.max.ms": 10,
    }
)
known = consumer.list_topics().topics
unread = {(topic, number) for topic in topics if topic in known for number in known[topic].partitions}
consumer.assign([TopicPartition(topic, number, OFFSET_BEGINNING) for topic, number in unread])
records: dict[str, list[object]] = {topic: [] for topic in topics}
while unread:
    message = consumer.poll(30)
    if message.error():
        assert message.error().code() == KafkaError._PARTITION_EOF, message.error()
        unread.discard((message.topic(), message.partition()))
    else:
        value = decode(message.value(), SerializationContext(message.topic(), MessageField.VALUE))
        records[message.topic()].append([message.key().decode(), value])
consumer.close()
print(json.dumps([records[topic] for topic in topics], default=spell))
