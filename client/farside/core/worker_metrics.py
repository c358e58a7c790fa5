"""The metrics that every worker exports. `farside.monitoring` keeps their names from being taken."""

# A counter's samples carry the suffix "_total".
COUNTERS = {
    "farside_ops": "Ops that ran, by name.",
    "farside_op_failures": "Ops that failed, by name.",
    "farside_ops_discarded": "Ops that were thrown away after a failure or a cancellation.",
    "farside_kernel_seconds": "Time spent running ops, without the waits for other queues.",
    "farside_sent_bytes": "Bytes sent to clients and to other workers.",
    "farside_received_bytes": "Bytes received from clients and from other workers.",
    "farside_peer_sent_bytes": "Bytes sent to other workers.",
}
GAUGES = {
    "farside_queue_depth": "Ops that have arrived and not yet run.",
    "farside_live_tensors": "Tensors held for all clients.",
    "farside_memory_bytes": "Bytes of the tensors held.",
    "farside_memory_limit_bytes": "The most that tensors may take.",
    "farside_clients": "Clients connected.",
}
