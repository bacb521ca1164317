//! Notes, as this crate writes them and as others do, against `readelf`.
#![cfg(feature = "trace")]

use std::path::Path;
use std::process::Command;

usdt::probe!(demo:request(id, bytes));

#[cfg(target_arch = "x86_64")]
const NOP: &[u8] = &[0x90];
#[cfg(target_arch = "aarch64")]
const NOP: &[u8] = &0xd503_201f_u32.to_le_bytes();

/// The provider, name and arguments of each probe, by `readelf`.
fn readelf(path: &Path) -> Vec<[String; 3]> {
    let output = Command::new("readelf")
        .args(["-n", "-W"])
        .arg(path)
        .output()
        .expect("readelf is missing: install binutils");
    let text = String::from_utf8(output.stdout).unwrap();
    let field = |key| {
        text.lines()
            .filter_map(move |line| Some(line.split_once(key)?.1.trim().to_owned()))
    };
    field("Provider:")
        .zip(field("Name:"))
        .zip(field("Arguments:"))
        .map(|((a, b), c)| [a, b, c])
        .collect()
}

fn checked_probes(path: &Path) -> Vec<usdt::Probe> {
    let bytes = std::fs::read(path).unwrap();
    let probes = usdt::probes(&bytes[..]).unwrap();
    let ours: Vec<_> = probes
        .iter()
        .map(|p| [&p.provider, &p.name, &p.arguments].map(String::clone))
        .collect();
    assert_eq!(ours, readelf(path));
    for probe in &probes {
        let code = &bytes[probe.offset as usize..];
        assert!(code.starts_with(NOP), "{probe:?} is not at a nop");
        usdt::parse_arguments(&probe.arguments).unwrap();
    }
    probes
}

#[test]
fn our_own_probe_is_standard() {
    assert!(!request::enabled());
    request::fire(1, 2);
    let probes = checked_probes(&std::env::current_exe().unwrap());
    let probe = probes
        .iter()
        .find(|probe| probe.provider == "demo")
        .unwrap();
    assert_eq!(
        (probe.name.as_str(), probe.semaphore_offset.is_some()),
        ("request", true)
    );
    let arguments = usdt::parse_arguments(&probe.arguments).unwrap();
    assert!(arguments[0].is_in_call_register(0) && arguments[1].is_in_call_register(1));
    assert!(!arguments[1].is_in_call_register(0));
}

#[test]
fn the_probes_of_the_systems_cpython_are_read() {
    let probes = checked_probes(Path::new("/usr/bin/python3"));
    let audit = probes.iter().find(|probe| probe.name == "audit");
    let audit = audit.expect("/usr/bin/python3 was built without probes");
    assert_eq!(usdt::parse_arguments(&audit.arguments).unwrap().len(), 2);
    assert!(audit.semaphore_offset.is_some());
}

#[test]
fn moved_sections_move_the_probe_and_its_semaphore() {
    let mut body: Vec<u8> = [0x1010u64, 0x2000, 0x3000]
        .iter()
        .flat_map(|address| address.to_le_bytes())
        .collect();
    body.extend(b"p\0n\0\0");
    let probe = usdt::parse_note(&body, Some(0x2500), Some).unwrap();
    assert_eq!(
        (probe.offset, probe.semaphore_offset),
        (0x1510, Some(0x3500))
    );
    for len in 0..body.len() {
        assert!(matches!(
            usdt::parse_note(&body[..len], None, Some),
            Err(usdt::NoteError::Truncated)
        ));
    }
    assert!(
        usdt::parse_note(&body, None, |_| None)
            .unwrap_err()
            .to_string()
            .contains("p:n")
    );
}

#[test]
fn other_files_are_refused() {
    assert!(
        usdt::probes(&b"#!/bin/sh\n"[..])
            .unwrap_err()
            .to_string()
            .contains("ELF")
    );
}
