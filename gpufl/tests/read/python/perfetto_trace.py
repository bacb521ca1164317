"""Replays a trace through Perfetto's own protobuf bindings, and prints its totals as JSON."""

import collections
import json
import sys
from pathlib import Path

from perfetto.protos.perfetto.trace.perfetto_trace_pb2 import Trace, TrackEvent

trace = Trace.FromString(Path(sys.argv[1]).read_bytes())
size = trace.ByteSize()
trace.DiscardUnknownFields()
assert trace.ByteSize() == size, "the trace has a field that Perfetto does not know"

tracks, events = {}, []
strings = collections.defaultdict(dict)
for packet in trace.packet:
    if packet.sequence_flags & packet.SEQ_INCREMENTAL_STATE_CLEARED:
        strings.clear()
    for field, entries in packet.interned_data.ListFields():
        for entry in entries:
            strings[field.name][entry.iid] = getattr(entry, "name", None) or entry.str.decode()
    if packet.HasField("track_descriptor"):
        track = packet.track_descriptor
        assert track.uuid not in tracks and track.parent_uuid in [0, *tracks]
        tracks[track.uuid] = track
        continue
    event, category = packet.track_event, None
    assert tracks[event.track_uuid].HasField("counter") == (event.type == TrackEvent.TYPE_COUNTER)
    if event.type in (TrackEvent.TYPE_SLICE_BEGIN, TrackEvent.TYPE_INSTANT):
        assert strings["event_names"][event.name_iid].isprintable()
        category = strings["event_categories"][event.category_iids[0]]
        for annotation in event.debug_annotations:
            assert annotation.name_iid in strings["debug_annotation_names"]
            values = strings["debug_annotation_string_values"]
            assert annotation.HasField("uint_value") or annotation.string_value_iid in values
    events.append((packet.timestamp, event, category))

# Like Perfetto: sort by time, and let each end close the innermost open slice of its track.
totals = collections.defaultdict(lambda: [0, 0])
open_slices, in_flight = collections.defaultdict(list), set()
arrows = counter_values = 0
for time, event, category in sorted(events, key=lambda item: item[0]):
    stack = open_slices[event.track_uuid]
    in_flight.update(event.flow_ids)
    for flow in event.terminating_flow_ids:
        in_flight.remove(flow)
        arrows += 1
    if event.type == TrackEvent.TYPE_SLICE_BEGIN:
        assert not stack or category == "nvtx", "only ranges nest"
        stack.append((time, category))
    elif event.type == TrackEvent.TYPE_SLICE_END:
        began, category = stack.pop()
        totals[category][0] += 1
        totals[category][1] += time - began
    counter_values += event.type == TrackEvent.TYPE_COUNTER
assert not in_flight and not any(open_slices.values())

pids = sorted(track.process.pid for track in tracks.values() if track.HasField("process"))
print(json.dumps({**totals, "arrows": arrows, "counter_values": counter_values, "pids": pids}))
