//! Tensors between guard bytes, which hold `POISON` unless a call writes out of bounds.

use ferro_ep::{Backend, DType, Output, View, ViewMut};

use super::fixture::{Arena, RankFixture};
use super::pinned;
use ferro_ep::reference::table::{POISON, Table};
use ferro_ep::reference::verify;

/// At least this much poison, and at least a row of it, lies on each side.
const GUARD_BYTES: usize = 256;

/// How elements lie in memory. Only scales may be other than dense.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Strides {
    Dense,
    /// Dense, but aligned to no more than an element.
    Misaligned,
    /// With gaps between the columns, as GEMMs align them.
    ColumnMajor,
    /// With gaps between the rows, and between a row's elements.
    Spaced,
    /// Column-major within each expert of this capacity.
    ByExpert(usize),
    /// In tiles, which start anew with each expert if they have this capacity.
    Tiled(Option<usize>),
}

pub struct Guarded {
    start: u64,
    bytes: usize,
    /// Where the first element lies after `start`.
    offset: usize,
    strides: [usize; 2],
    capacity: Option<usize>,
    is_tiled: bool,
    backend: Backend,
    initial: Table,
}

impl Guarded {
    /// A tensor of `rows` rows that starts with `contents` and is poison after that.
    pub fn new(
        fixture: &mut RankFixture,
        arena: Arena,
        strides: Strides,
        rows: usize,
        contents: &Table,
    ) -> Self {
        let (columns, size) = (contents.columns, contents.dtype.size());
        let guard = contents.row_bytes().next_multiple_of(GUARD_BYTES);
        let (capacity, is_tiled) = match strides {
            Strides::ByExpert(rows) => (Some(rows), false),
            Strides::Tiled(capacity) => (capacity, true),
            _ => (None, false),
        };
        let rows = capacity.map_or(rows, |capacity| rows / capacity * capacity);
        let (offset, strides) = match strides {
            Strides::ByExpert(capacity) => (guard, [1, capacity]),
            Strides::Dense | Strides::Tiled(_) => (guard, [columns, 1]),
            Strides::Misaligned => (guard + size, [columns, 1]),
            Strides::ColumnMajor => (guard, [1, (rows + 1).next_multiple_of(4)]),
            Strides::Spaced => (guard, [2 * columns + 3, 2]),
        };
        let stored_rows = if is_tiled { tiled_rows(rows, capacity) } else { rows };
        let bytes = offset
            + (stored_rows * strides[0].max(columns)).max(columns * strides[1]) * size
            + guard;
        let tensor = Self {
            start: fixture.cut(arena, bytes),
            bytes,
            offset,
            strides,
            capacity,
            is_tiled,
            backend: fixture.buffer.backend(),
            initial: extended(contents, rows),
        };
        tensor.reset(fixture);
        tensor
    }

    pub fn input(fixture: &mut RankFixture, arena: Arena, contents: &Table) -> Self {
        Self::new(fixture, arena, Strides::Dense, contents.rows, contents)
    }

    pub fn output(
        fixture: &mut RankFixture,
        arena: Arena,
        dtype: DType,
        shape: [usize; 2],
    ) -> Self {
        Self::input(fixture, arena, &Table::poisoned(dtype, shape))
    }

    pub fn view(&self) -> View<'_> {
        let (address, table) = (self.start + self.offset as u64, &self.initial);
        let (shape, strides) = match self.capacity {
            _ if self.is_tiled => {
                ([tiled_rows(table.rows, self.capacity), table.columns], self.strides)
            }
            Some(capacity) => ([table.rows / capacity * table.columns, capacity], [capacity, 1]),
            None => (table.shape(), self.strides),
        };
        // SAFETY: the elements lie in an arena, which lives until the fixture has drained.
        unsafe { View::from_raw(address, table.dtype, shape, strides, self.backend) }
    }

    /// An output of `rows`, whose scales these are.
    pub fn as_scales_of<'a>(&'a mut self, rows: ViewMut<'a>) -> Output<'a> {
        let scaled = match self.capacity {
            _ if self.is_tiled => Output::scaled_in_tiles,
            Some(_) => Output::scaled_by_expert,
            None => Output::scaled,
        };
        scaled(rows, self.view_mut())
    }

    pub fn view_mut(&mut self) -> ViewMut<'_> {
        // SAFETY: arenas are writable, and no other live tensor was cut from this range.
        unsafe { ViewMut::from_view(self.view()) }
    }

    /// Restores the first contents.
    pub fn reset(&self, fixture: &mut RankFixture) {
        // SAFETY: as for `view_mut`.
        let target = unsafe { ViewMut::from_view(self.whole()) };
        pinned::with_bytes(POISON, self.bytes, |image| {
            self.write_first_contents(image);
            fixture.buffer.copy(View::from_slice(image, 1).unwrap(), target).unwrap();
        });
    }

    /// The elements, row by row. Requires that all else is still poison.
    pub fn read(&self, fixture: &mut RankFixture, name: &str) -> Vec<u8> {
        pinned::with_bytes(0, self.bytes, |image| {
            let copied = fixture.buffer.copy(self.whole(), ViewMut::from_slice(image, 1).unwrap());
            // A poisoned buffer still copies, and then repeats its error.
            assert!(copied.is_ok() || fixture.buffer.poll().is_err(), "{copied:?}");
            let mut elements = Vec::new();
            for run in self.runs() {
                elements.extend_from_slice(&image[run.clone()]);
                image[run].fill(POISON);
            }
            if *image != vec![POISON; self.bytes] {
                let byte = image.iter().position(|&byte| byte != POISON).unwrap() as isize;
                panic!("a call wrote outside {name}, at byte {}", byte - self.offset as isize);
            }
            elements
        })
    }

    /// Requires `expected` in the first rows, and poison in the others and all round.
    pub fn check(&self, fixture: &mut RankFixture, name: &str, expected: &Table) {
        let expected = extended(expected, self.initial.rows);
        let outcome = verify::host_rows(name, &self.read(fixture, name), 0, &expected);
        outcome.unwrap_or_else(|fault| panic!("{fault}"));
    }

    pub fn check_unchanged(&self, fixture: &mut RankFixture, name: &str) {
        self.check(fixture, &format!("{name}, which must not change,"), &self.initial);
    }

    fn whole(&self) -> View<'_> {
        // SAFETY: as for `view`.
        unsafe { View::from_raw(self.start, DType::U8, [self.bytes, 1], [1, 1], self.backend) }
    }

    /// The byte ranges of the elements, in row-major order.
    fn runs(&self) -> impl Iterator<Item = std::ops::Range<usize>> {
        let (size, columns) = (self.initial.dtype.size(), self.initial.columns);
        let run = if self.strides[1] == 1 && !self.is_tiled { columns } else { 1 };
        (0..self.initial.rows * columns).step_by(run).map(move |index| {
            let (row, group_rows) = (index / columns, self.capacity.unwrap_or(usize::MAX));
            let row_start = (row - row % group_rows) * columns + row % group_rows * self.strides[0];
            let mut element = row_start + index % columns * self.strides[1];
            // Other widths have no tiles, and are only there to be refused.
            if self.is_tiled && columns.is_multiple_of(4) {
                let row = tiled_rows(row - row % group_rows, self.capacity) + row % group_rows;
                let tile = row / 128 * (columns / 4) + index % columns / 4;
                element = tile * 512 + row % 32 * 16 + row % 128 / 32 * 4 + index % 4;
            }
            self.offset + element * size..self.offset + (element + run) * size
        })
    }

    fn write_first_contents(&self, image: &mut [u8]) {
        let table = &self.initial;
        let mut elements = vec![0; table.rows * table.row_bytes()];
        table.write_rows(0, &mut elements);
        let mut remaining = &elements[..];
        for run in self.runs() {
            image[run.clone()].copy_from_slice(remaining.split_off(..run.len()).unwrap());
        }
    }
}

/// The rows of the tiles that hold so many, which are whole experts if those have a `capacity`.
fn tiled_rows(rows: usize, capacity: Option<usize>) -> usize {
    match capacity {
        Some(capacity) => rows / capacity * capacity.next_multiple_of(128),
        None => rows.next_multiple_of(128),
    }
}

/// `table`, then poison up to `rows` rows.
fn extended(table: &Table, rows: usize) -> Table {
    assert!(table.rows <= rows, "{} rows do not fit in {rows}", table.rows);
    let table = table.clone();
    Table::new(table.dtype, [rows, table.columns], move |row, bytes| {
        if row < table.rows { table.write_row(row, bytes) } else { bytes.fill(POISON) }
    })
}
