//! The line table of a real cubin.

use gpufl_abi::cubin::sections;
use gpufl_stacks::CubinLines;

const CUBIN: &[u8] = include_bytes!("../../../tests/workloads/lines.cubin");
const SOURCE: &str = include_str!("../../../tests/workloads/lines.cu");
const CHASE: &[u8] = b"_Z5chasePKjPjj";

fn line_of(name: &str) -> u32 {
    let mark = format!("line: {name}");
    1 + SOURCE
        .lines()
        .position(|line| line.ends_with(&mark))
        .unwrap() as u32
}

#[test]
fn an_instruction_has_its_own_functions_line_and_those_inlined_there() {
    let table = CubinLines::parse(sections(CUBIN).unwrap());
    let lines = |function, offset| {
        Vec::from_iter(
            table
                .lines(function, offset)
                .into_iter()
                .map(|found| (found.inlined, found.line)),
        )
    };
    // Both functions begin at address zero.
    assert_eq!(lines(CHASE, 0), [(None, line_of("chase"))]);
    assert_eq!(lines(b"fill", 0), [(None, line_of("fill"))]);
    assert_eq!(
        lines(CHASE, 0xa0),
        [
            (None, line_of("loop")),
            (Some("_Z6followPKjj".into()), line_of("load"))
        ]
    );
    assert_eq!(lines(CHASE, 0xb0), [(None, line_of("loop"))]);
    assert_eq!(&*table.lines(CHASE, 0)[0].file, "/src/lines.cu");
    assert_eq!([lines(CHASE, 0x200), lines(b"other", 0)], [[], []]);
}

#[test]
fn no_damaged_byte_makes_it_panic_or_loop() {
    let mut readable = 0;
    for (index, flip) in (0..CUBIN.len()).flat_map(|index| [(index, 0x01), (index, 0xff)]) {
        let mut cubin = CUBIN.to_vec();
        cubin[index] ^= flip;
        if let Some(sections) = sections(&cubin) {
            readable += CubinLines::parse(sections).lines(CHASE, 0xa0).len().min(1);
        }
    }
    assert!((CUBIN.len()..2 * CUBIN.len()).contains(&readable));
    assert!(sections(&CUBIN[..100]).is_none());
}
