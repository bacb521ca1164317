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
sequences = collections.defaultdict(lambda: collections.defaultdict(dict))
samples = collections.Counter()
for packet in trace.packet:
    interned = sequences[packet.trusted_packet_sequence_id]
    if packet.sequence_flags & packet.SEQ_INCREMENTAL_STATE_CLEARED:
        interned.clear()
    for field, entries in packet.interned_data.ListFields():
        for entry in entries:
            interned[field.name][entry.iid] = entry
    if packet.HasField("perf_sample"):
        sample = packet.perf_sample
        threads = [(track.thread.pid, track.thread.tid) for track in tracks.values()]
        assert (sample.pid, sample.tid) in threads
        names = []
        for iid in interned["callstacks"][sample.callstack_iid].frame_ids:
            frame = interned["frames"][iid]
            (path,) = interned["mappings"][frame.mapping_id].path_string_ids
            assert path in interned["mapping_paths"]
            names.append(interned["function_names"][frame.function_name_id].str.decode())
        assert "".join(names).isprintable()
        samples[";".join(names)] += 1
        continue
    if packet.HasField("track_descriptor"):
        track = packet.track_descriptor
        assert track.uuid not in tracks and track.parent_uuid in [0, *tracks]
        tracks[track.uuid] = track
        continue
    event, category, name = packet.track_event, None, None
    assert tracks[event.track_uuid].HasField("counter") == (event.type == TrackEvent.TYPE_COUNTER)
    if event.type in (TrackEvent.TYPE_SLICE_BEGIN, TrackEvent.TYPE_INSTANT):
        name = interned["event_names"][event.name_iid].name
        assert name.isprintable()
        category = interned["event_categories"][event.category_iids[0]].name
        for annotation in event.debug_annotations:
            assert annotation.name_iid in interned["debug_annotation_names"]
            values = interned["debug_annotation_string_values"]
            assert annotation.HasField("uint_value") or annotation.string_value_iid in values
    events.append((packet.timestamp, event, category, name))

# Like Perfetto: sort by time, and let each end close the innermost open slice of its track.
totals = collections.defaultdict(lambda: [0, 0])
open_slices, in_flight = collections.defaultdict(list), set()
frames = collections.defaultdict(list)
arrows = counter_values = 0
for time, event, category, name in sorted(events, key=lambda item: item[0]):
    stack = open_slices[event.track_uuid]
    in_flight.update(event.flow_ids)
    for flow in event.terminating_flow_ids:
        in_flight.remove(flow)
        arrows += 1
    if event.type == TrackEvent.TYPE_SLICE_BEGIN:
        assert not stack or category in ("nvtx", "stack"), "only ranges and frames nest"
        stack.append((time, category, name))
    elif event.type == TrackEvent.TYPE_SLICE_END:
        path = ";".join(name for _, _, name in stack)
        began, category, _ = stack.pop()
        if category == "stack":
            frames[path].append(time - began)
        totals[category][0] += 1
        totals[category][1] += time - began
    counter_values += event.type == TrackEvent.TYPE_COUNTER
assert not in_flight and not any(open_slices.values())

pids = sorted(track.process.pid for track in tracks.values() if track.HasField("process"))
totals.update(arrows=arrows, counter_values=counter_values, pids=pids)
print(json.dumps({**totals, "frames": frames, "samples": samples}))
