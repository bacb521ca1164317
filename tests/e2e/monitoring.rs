//! The dashboard and the alert rules in `deploy/monitoring`, beside what an agent serves.

use std::fs;

use gpufl_tests::paths::{source, tool};
use serde_json::{Value, json};

use crate::operations::agent_after_five_launches;
use crate::support::{Session, run};

fn read(name: &str) -> String {
    fs::read_to_string(source("../deploy/monitoring").join(name)).unwrap()
}

#[test]
fn every_metric_that_they_name_is_served() {
    let (agent, _job, _session) = agent_after_five_launches(Session::new(), &[]);
    let page = agent.get("/metrics");
    for file in ["dashboard.json", "alerts.yaml"] {
        let text = read(file);
        let words = text.split(|c: char| !c.is_ascii_alphanumeric() && c != '_');
        let names = Vec::from_iter(words.filter(|word| word.starts_with("gpufl_")));
        assert!(!names.is_empty());
        for name in names {
            assert!(
                page.contains(&format!("# TYPE {name} ")),
                "{file} names {name}"
            );
        }
    }
}

/// `cargo xtask lint` has promtool test the alert rules.
#[test]
fn the_dashboards_queries_are_valid() {
    let dashboard: Value = serde_json::from_str(&read("dashboard.json")).unwrap();
    let panels = dashboard["panels"].as_array().unwrap().iter();
    let targets = panels
        .filter_map(|panel| panel["targets"].as_array())
        .flatten();
    let rules = Vec::from_iter(targets.zip(0..).map(|(target, number)| {
        let query = target["expr"]
            .as_str()
            .unwrap()
            .replace("$__rate_interval", "1m");
        json!({"record": format!("query{number}"), "expr": query})
    }));
    assert!(!rules.is_empty());
    let session = Session::new();
    let groups = json!({"groups": [{"name": "dashboard", "rules": rules}]});
    fs::write(session.path("rules.yaml"), groups.to_string()).unwrap();
    let promtool = tool("prometheus/promtool").unwrap();
    run(&mut session.command(&[promtool.to_str().unwrap(), "check", "rules", "rules.yaml"]))
        .succeeded();
}
