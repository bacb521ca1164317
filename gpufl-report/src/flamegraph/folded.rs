//! Folded stacks, and the SVG flame graphs that are drawn from them.

use std::collections::BTreeMap;
use std::io::{self, Write};

use gpufl_query::Profile;
use inferno::flamegraph::color::{BackgroundColor, Color, PaletteMap, StrokeColor};
use inferno::flamegraph::{Direction, Options, TextTruncateDirection, from_lines};

use super::path::{Naming, Role, path};
use crate::escape::{folded, plain};

/// Values by folded stack.
#[derive(Default)]
pub struct Folded {
    lines: BTreeMap<String, u64>,
    colours: PaletteMap,
}

impl Folded {
    pub fn of(profile: &Profile, group_by: &[String], naming: Naming) -> Self {
        let mut all = Self::default();
        for sample in &profile.samples {
            let nodes = path(sample, group_by, naming);
            all.add(
                nodes
                    .iter()
                    .map(|(role, name)| (name.as_str(), colour(*role))),
                sample.value,
            );
        }
        all
    }

    /// Frames of one name share a colour.
    pub fn add<'a>(&mut self, frames: impl Iterator<Item = (&'a str, Color)>, value: u64) {
        let names = frames.map(|(name, colour)| {
            let name = folded(name);
            if self.colours.get(&name).is_none() {
                self.colours.insert(&name, colour);
            }
            name
        });
        let sum = self
            .lines
            .entry(names.collect::<Vec<_>>().join(";"))
            .or_default();
        *sum = sum.saturating_add(value);
    }

    pub fn write_text(&self, out: &mut dyn Write) -> io::Result<()> {
        self.lines
            .iter()
            .try_for_each(|(stack, value)| writeln!(out, "{stack} {value}"))
    }

    pub fn write_svg(
        mut self,
        title: &str,
        subtitle: &str,
        unit: &str,
        out: &mut dyn Write,
    ) -> io::Result<()> {
        // inferno sums the values without checking for overflow, so huge ones are scaled down.
        let total: u128 = self.lines.values().map(|value| u128::from(*value)).sum();
        let divisor = (total >> 62) as u64 + 1;
        let lines: Vec<_> = self
            .lines
            .iter()
            .map(|(stack, value)| format!("{stack} {}", value / divisor))
            .collect();
        self.colours.insert("", colour(Role::Marker));
        let mut options = Options::default();
        // A picture opens at its top, and a deep stack is taller than a window.
        options.direction = Direction::Inverted;
        options.title = plain(title).into();
        options.subtitle = Some(plain(subtitle).into());
        options.count_name = unit.into();
        options.name_type = "Frame:".into();
        options.bgcolors = Some(BackgroundColor::Flat(Color::new(255, 255, 255)));
        options.stroke_color = StrokeColor::Color(Color::new(255, 255, 255));
        options.text_truncate_direction = TextTruncateDirection::Right;
        options.palette_map = Some(&mut self.colours);
        from_lines(&mut options, lines.iter().map(String::as_str), out)
    }
}

/// The same as in the page's style sheet.
fn colour(role: Role) -> Color {
    match role {
        Role::Process => Color::new(0xc9, 0xbf, 0xf0),
        Role::Python => Color::new(0x9c, 0xc7, 0xf5),
        Role::Native | Role::Interpreter => Color::new(0xf6, 0xcf, 0x8b),
        Role::Marker => Color::new(0xd3, 0xd7, 0xde),
        Role::Gpu => Color::new(0x7f, 0xd6, 0xa8),
    }
}
