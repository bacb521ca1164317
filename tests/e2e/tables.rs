//! The report's tables by module and operator, from real PyTorch.

use std::collections::BTreeMap;

use serde_json::Value;

use crate::recognition::record_rounds;
use crate::support::{Session, pytorch, script};

/// Each row's forward and backward time, in units of `ns`.
fn passes<'a>(table: &'a Value, key: &str, ns: u64) -> BTreeMap<&'a str, [u64; 2]> {
    let rows = table.as_array().unwrap().iter();
    BTreeMap::from_iter(rows.map(|row| {
        let times = ["forward_ns", "backward_ns"].map(|pass| row[pass].as_u64().unwrap() / ns);
        (row[key].as_str().unwrap(), times)
    }))
}

#[test]
fn each_module_and_operator_has_the_time_of_its_products() {
    let [a, b, c, d] = pytorch("2.10");
    let job = [&*a, &b, &c, &d, &script("torch_model.py"), "plain"];
    let (recording, rounds) = record_rounds(Session::new(), &job, "");
    // The time of a product of width one, over all the steps.
    let (report, ns) = (recording.report(), 10 * rounds * 4 * 8);
    let widths = [
        ("Net", 98),
        ("Net.layers.0", 32),
        ("Net.layers.0.up", 16),
        ("Net.layers.0.down", 16),
        ("Net.layers.1", 64),
        ("Net.layers.1.up", 32),
        ("Net.layers.1.down", 32),
    ];
    let modules = widths.map(|(path, width)| (path, [width, 2 * width]));
    assert_eq!(passes(&report["modules"], "path", ns), modules.into());
    let operators = [
        ("aten::linear", [96, 0]),
        ("aten::matmul", [2, 0]),
        ("MmBackward0", [0, 196]),
    ];
    assert_eq!(passes(&report["operators"], "name", ns), operators.into());
    assert_eq!(report["modules"][0]["class"], "Net");
    assert_eq!(report["pytorch"]["unlinked_backward_ns"], 0);
}
