//! The two nested column types: lists of frames, and maps of labels.

use std::cell::RefCell;
use std::sync::Arc;

use arrow_array::cast::AsArray;
use arrow_array::types::UInt32Type;
use arrow_array::{Array, ArrayRef, BooleanArray, ListArray, MapArray};
use arrow_array::{StringArray, StructArray, UInt32Array};
use arrow_buffer::OffsetBuffer;
use arrow_schema::{DataType, Field, FieldRef, Fields};
use xxhash_rust::xxh3::xxh3_64;

use super::view::{NOT_SELECTED, View};
use crate::{Frame, FrameKind, Labels};

// Inner fields have the names that Parquet gives them, so both file formats yield one schema.

fn frame_fields() -> Fields {
    Fields::from(vec![
        Field::new("kind", DataType::Utf8, false),
        Field::new("function", DataType::Utf8, false),
        Field::new("file", DataType::Utf8, true),
        Field::new("line", DataType::UInt32, true),
        Field::new("module", DataType::Utf8, true),
        Field::new("inlined", DataType::Boolean, false),
    ])
}

fn frame_element() -> FieldRef {
    Field::new_struct("element", frame_fields(), false).into()
}

pub(super) fn frames_type() -> DataType {
    DataType::List(frame_element())
}

fn label_fields() -> Fields {
    Fields::from(
        ["key", "value"]
            .map(|name| Field::new(name, DataType::Utf8, false))
            .to_vec(),
    )
}

fn label_entry() -> FieldRef {
    Field::new_struct("key_value", label_fields(), false).into()
}

pub(super) fn labels_type() -> DataType {
    DataType::Map(label_entry(), false)
}

pub(super) fn frames_array(lists: &[Vec<Frame>]) -> ArrayRef {
    let frames = || lists.iter().flatten();
    let texts = |text: fn(&Frame) -> Option<&str>| frames().map(text).collect::<StringArray>();
    let columns: Vec<ArrayRef> = vec![
        Arc::new(texts(|frame| Some(frame.kind.name()))),
        Arc::new(texts(|frame| Some(&frame.function))),
        Arc::new(texts(|frame| frame.file.as_deref())),
        Arc::new(frames().map(|frame| frame.line).collect::<UInt32Array>()),
        Arc::new(texts(|frame| frame.module.as_deref())),
        Arc::new(BooleanArray::from(
            frames().map(|frame| frame.inlined).collect::<Vec<_>>(),
        )),
    ];
    let offsets = OffsetBuffer::from_lengths(lists.iter().map(Vec::len));
    let values = Arc::new(StructArray::new(frame_fields(), columns, None));
    Arc::new(ListArray::new(frame_element(), offsets, values, None))
}

pub(super) fn labels_array(maps: &[Labels]) -> ArrayRef {
    let (keys, values): (Vec<&str>, Vec<&str>) = maps
        .iter()
        .flatten()
        .map(|(key, value)| (key.as_str(), value.as_str()))
        .unzip();
    let columns = [keys, values].map(|texts| Arc::new(StringArray::from(texts)) as ArrayRef);
    let offsets = OffsetBuffer::from_lengths(maps.iter().map(Labels::len));
    let entries = StructArray::new(label_fields(), columns.into(), None);
    Arc::new(MapArray::new(label_entry(), offsets, entries, None, false))
}

fn span(offsets: &[i32], row: usize) -> std::ops::Range<usize> {
    offsets[row] as usize..offsets[row + 1] as usize
}

/// The same few thousand names fill every stack, so a text that was read lately is not copied again.
fn shared(text: &str) -> Arc<str> {
    const SLOTS: usize = 1 << 15;
    thread_local!(static RECENT: RefCell<Vec<Arc<str>>> = RefCell::new(vec![Arc::default(); SLOTS]));
    RECENT.with_borrow_mut(|recent| {
        let slot = &mut recent[xxh3_64(text.as_bytes()) as usize % SLOTS];
        if **slot != *text {
            *slot = text.into();
        }
        slot.clone()
    })
}

/// A column of lists of frames.
#[derive(Clone, Copy)]
pub struct FrameLists<'a>(Option<&'a ListArray>);

impl<'a> FrameLists<'a> {
    pub(super) fn new(array: Option<&'a ArrayRef>) -> Self {
        Self(array.map(|array| array.as_list()))
    }

    /// The frames in `row`, from root to leaf. One of a kind that is not known counts as native.
    pub fn get(&self, row: usize) -> Vec<Frame> {
        let lists = self.0.expect(NOT_SELECTED);
        let frames = lists.values().as_struct();
        let [kind, function, file, module] =
            [0, 1, 2, 4].map(|index| frames.column(index).as_string::<i32>());
        let line = frames.column(3).as_primitive::<UInt32Type>();
        let inlined = frames.column(5).as_boolean();
        let optional =
            |texts: &StringArray, at| texts.is_valid(at).then(|| shared(texts.value(at)));
        span(lists.offsets(), row)
            .map(|at| Frame {
                kind: FrameKind::from_name(kind.value(at)).unwrap_or(FrameKind::Native),
                function: shared(function.value(at)),
                file: optional(file, at),
                line: line.is_valid(at).then(|| line.value(at)),
                module: optional(module, at),
                inlined: inlined.value(at),
            })
            .collect()
    }
}

impl View for FrameLists<'_> {
    type Item = Vec<Frame>;

    fn at(&self, row: usize) -> Vec<Frame> {
        self.get(row)
    }
}

/// A column of maps of labels.
#[derive(Clone, Copy)]
pub struct LabelMaps<'a>(Option<&'a MapArray>);

impl<'a> LabelMaps<'a> {
    pub(super) fn new(array: Option<&'a ArrayRef>) -> Self {
        Self(array.map(|array| array.as_map()))
    }

    /// The labels in `row`.
    pub fn get(&self, row: usize) -> Labels {
        let maps = self.0.expect(NOT_SELECTED);
        let (keys, values) = (
            maps.keys().as_string::<i32>(),
            maps.values().as_string::<i32>(),
        );
        span(maps.offsets(), row)
            .map(|at| (keys.value(at).into(), values.value(at).into()))
            .collect()
    }
}

impl View for LabelMaps<'_> {
    type Item = Labels;

    fn at(&self, row: usize) -> Labels {
        self.get(row)
    }
}
