//! Reads which of the model's lines each line of `torch.compile`'s generated code came from.
//!
//! Inductor keeps that in each `CompiledFxGraph`, as pairs of a line and a traceback. It has none for the
//! *partitions* that it puts in CUDA graphs, so their calls of libraries are matched to the graph's nodes.

use std::collections::{BTreeMap, HashMap};

use super::Objects;
use super::sources::{Place, ReadFile, Sources};

const MAX_BYTES: usize = 1 << 20;
const MAX_TRACEBACK_BYTES: usize = 8192;
const MAX_CODE_BYTES: usize = 8 << 20;
const MAX_PATH_BYTES: usize = 1024;

/// The name of the generated file, and then for each run of its lines: a NUL, the first line's number,
/// and a line `FILE:LINE[FUNCTION]` for each frame.
pub fn line_map(objects: &Objects, graph: u64, read_file: ReadFile) -> Option<String> {
    let attribute = |name| Some(objects.attribute(graph, name)?.1);
    let (mut tracebacks, mut bytes) = (Vec::new(), 0);
    for entry in objects.list(attribute("cache_linemap")?)? {
        let [line, traceback] = objects.pair(entry)?;
        let traceback = objects
            .string(traceback, MAX_TRACEBACK_BYTES)
            .unwrap_or_default();
        bytes += traceback.len();
        (bytes <= MAX_CODE_BYTES).then_some(())?;
        tracebacks.push((objects.small_integer(line)? as usize, traceback));
    }
    let runs = tracebacks
        .iter()
        .map(|(line, it)| (*line, Vec::from_iter(in_traceback(it))));
    let mut runs = BTreeMap::from_iter(runs);
    let text = |name| {
        objects
            .string(attribute(name)?, MAX_CODE_BYTES)
            .filter(|it| it.len() < MAX_CODE_BYTES)
    };
    let code = text("source_code").filter(|code| code.contains(PARTITION));
    let texts = code.and_then(|code| Some((code, text("inductor_post_grad_graph_str")?)));
    for (line, place) in texts
        .iter()
        .flat_map(|(code, nodes)| in_partitions(code, nodes))
    {
        runs.extend([(line, vec![place]), (line + 1, Vec::new())]);
    }

    let sources = Sources::find(
        runs.values().flatten(),
        &traced_files(objects, graph)?,
        read_file,
    );
    let mut map = objects.name(attribute("cache_key")?)? + ".py";
    for (line, places) in runs {
        map += &format!("\0{line}");
        map.extend(places.iter().filter_map(|place| sources.frame(place)));
        (map.len() <= MAX_BYTES).then_some(())?;
    }
    Some(map)
}

/// The files whose text this process has looked up. Dynamo traces a model even when Inductor's cache has
/// its graph, and takes each line's text from `linecache`, so the model's files are among them.
fn traced_files(objects: &Objects, graph: u64) -> Option<Vec<String>> {
    let mut object = objects.global_of(graph, "__call__", "logging")?;
    for name in ["traceback", "linecache", "cache"] {
        object = objects.attribute(object, name)?.1;
    }
    let keys = objects.items(object)?.into_iter();
    Some(
        keys.filter_map(|(key, _)| objects.string(key, MAX_PATH_BYTES))
            .collect(),
    )
}

fn in_traceback(traceback: &str) -> impl Iterator<Item = Place<'_>> {
    (traceback.lines().zip(traceback.lines().skip(1))).filter_map(|(head, code)| {
        let (file, rest) = head
            .trim_start()
            .strip_prefix("File \"")?
            .split_once("\", line ")?;
        let (line, function) = rest.split_once(", in ")?;
        Some(Place {
            file,
            line,
            function,
            code,
        })
    })
}

const PARTITION: &str = "def partition_";

/// The lines of partitions that call a library, each with the place of its node. Buffers are numbered in the
/// order of the graph's nodes, so the two match wherever each node of an operator became one call.
fn in_partitions<'a>(code: &str, graph: &'a str) -> Vec<(usize, Place<'a>)> {
    let word = |text: &'_ str, start| -> Option<String> {
        let rest = text.split_once::<&str>(start)?.1;
        Some(
            rest.split(|it: char| !it.is_alphanumeric() && it != '_')
                .next()?
                .into(),
        )
    };
    let (mut nodes, mut place) = (HashMap::<_, Vec<_>>::new(), None);
    for line in graph.lines().map(str::trim_start) {
        if line.starts_with('#') {
            place = in_comment(line);
        } else if let Some(operator) = word(line, " = torch.ops.aten.") {
            nodes.entry(operator).or_default().push(place);
        }
    }
    let (mut calls, mut is_inside) = (BTreeMap::<_, Vec<_>>::new(), false);
    for (index, line) in code.lines().enumerate() {
        is_inside = line.starts_with(PARTITION) || (is_inside && line.starts_with(' '));
        let operator = word(line, " extern_kernels.").or_else(|| word(line, " = torch.ops.aten."));
        let buffer = word(line, "out=buf").or_else(|| word(line, " buf"));
        if let Some(operator) = operator.filter(|_| !line.trim_start().starts_with('#')) {
            let buffer = buffer.and_then(|number| number.parse::<u32>().ok());
            (calls.entry(operator).or_default()).push((buffer, index + 1, is_inside));
        }
    }
    let mut matched = Vec::new();
    for (operator, mut calls) in calls {
        calls.sort();
        let nodes = nodes.remove(&operator).unwrap_or_default();
        if calls.len() == nodes.len() && calls[0].0.is_some() {
            let inside = calls
                .into_iter()
                .zip(nodes)
                .filter(|((_, _, is_inside), _)| *is_inside);
            matched.extend(inside.filter_map(|((_, line, _), place)| Some((line, place?))));
        }
    }
    matched.sort_by_key(|it| it.0);
    matched
}

fn in_comment(comment: &str) -> Option<Place<'_>> {
    let (head, code) = comment.split_once("File: ")?.1.split_once(", code: ")?;
    let (head, function) = head.rsplit_once(" in ")?;
    let (file, line) = head.rsplit_once(':')?;
    Some(Place {
        file,
        line,
        function,
        code,
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_partitions_calls_match_their_nodes_by_buffer_unless_one_was_fused() {
        let graph = "# File: /m.py:12 in forward, code: h = up(x)
            mm: \"f32[4]\" = torch.ops.aten.mm.default(x, w)
            bmm: \"f32[4]\" = torch.ops.aten.bmm.default(x, w)
            # File: /m.py:13 in forward, code: return down(h)
            mm_1: \"f32[4]\" = torch.ops.aten.mm.default(h, w)
            bmm_1: \"f32[4]\" = torch.ops.aten.bmm.default(h, w)
            # No stacktrace found for following nodes
            mm_2: \"f32[4]\" = torch.ops.aten.mm.default(h, w)";
        let code = "#   %mm : [num_users=1] = torch.ops.aten.mm.default\ndef partition_0(args):
            extern_kernels.mm(buf1, primals_2, out=buf10)
            extern_kernels.mm(buf20, primals_1, out=buf9)
            extern_kernels.bmm(buf1, primals_1, out=buf2)
            extern_kernels.mm(buf1, primals_2, out=buf11)";
        let matched = in_partitions(code, graph)
            .into_iter()
            .map(|(line, it)| (line, it.line));
        assert_eq!(Vec::from_iter(matched), [(3, "13"), (4, "12")]);
    }
}
