# Prometheus alert rules, for a scrape job named ticklane.
groups:
  - name: ticklane
    rules:
      - alert: TicklaneDown
        expr: up{job="ticklane"} == 0
        for: 30s
        labels: {severity: critical}
        annotations: {summary: "ticklane does not answer, so perishable ticks are being missed"}
      - alert: TicklaneBrokerAway
        expr: ticklane_link_up{link="nats"} == 0
        for: 15s
        labels: {severity: critical}
        annotations: {summary: "No ticks are being taken. ticklane status gives the cause"}
      - alert: TicklaneStoreAway
        expr: ticklane_link_up{link="store"} == 0
        for: 1m
        labels: {severity: warning}
        annotations: {summary: "The store is away, and the backlog is going to spill files"}
      - alert: TicklaneLosingTicks
        expr: increase(ticklane_ticks_total{fate="dropped"}[5m]) > 0
        labels: {severity: critical}
        annotations: {summary: "Ticks were shed. ticklane.gaps has their spans"}
      - alert: TicklaneSpillFilling
        expr: ticklane_spill_bytes / ticklane_spill_limit_bytes > 0.5
        labels: {severity: critical}
        annotations: {summary: "The spill is over half full. Bring the store back, or raise spill_limit"}
      - alert: TicklaneStoreBehind
        expr: ticklane_lane_state{state="live"} == 0
        for: 5m
        labels: {severity: warning}
        annotations: {summary: "Lane {{ $labels.lane }} is not keeping up"}
      - alert: TicklaneSourceSilent
        expr: ticklane_source_silent == 1
        labels: {severity: warning}
        annotations: {summary: "Source {{ $labels.source }} is silent in session"}
      - alert: TicklaneSourceStale
        expr: ticklane_source_stale == 1
        for: 1m
        labels: {severity: warning}
        annotations: {summary: "No tick of source {{ $labels.source }} passes the age gate. Check its clock"}
      - alert: TicklaneRejects
        expr: increase(ticklane_ticks_total{fate="rejected"}[5m]) > 0
        labels: {severity: warning}
        annotations: {summary: "Input is being rejected. ticklane.rejects has the bytes and the reasons"}
      - alert: TicklaneDurableBacklog
        expr: ticklane_durable_backlog_messages > 10000
        for: 5m
        labels: {severity: warning}
        annotations: {summary: "The durable stream is filling, and a full one refuses publishers"}
