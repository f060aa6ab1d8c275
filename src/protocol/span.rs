//! Bounds-checked access to host memory that other threads and processes use too.

use std::marker::PhantomData;
use std::ops::Range;
use std::sync::atomic::{AtomicU32, AtomicU64};

use bytemuck::Pod;

/// An array of plain data, which is only ever copied in and out.
///
/// No reference into the array is made, so no aliasing rule applies to it. That matters after a
/// timeout, when a late rank may still read or write rows that their owner has taken back: the bytes
/// are then unspecified, and nothing else is affected.
///
/// As with a slice, an index out of bounds is a bug and panics.
#[derive(Debug)]
pub(crate) struct Span<'a, T = u8> {
    address: usize,
    len: usize,
    elements: PhantomData<&'a T>,
}

impl<T> Clone for Span<'_, T> {
    fn clone(&self) -> Self {
        *self
    }
}

impl<T> Copy for Span<'_, T> {}

impl<T> Default for Span<'_, T> {
    fn default() -> Self {
        Self { address: align_of::<T>(), len: 0, elements: PhantomData }
    }
}

impl<'a, T: Pod> Span<'a, T> {
    /// `len` elements at `address`, or none if that is 0.
    ///
    /// # Safety
    /// They must stay mapped for `'a`, and be writable if the span is written to. No reference may
    /// point at bytes that are written, and a thread must read another's writes only after a flag or
    /// a join.
    #[inline(always)]
    pub(crate) unsafe fn new(address: u64, len: usize) -> Self {
        match address {
            0 => Self::default(),
            _ => Self { address: address as usize, len, elements: PhantomData },
        }
    }

    /// # Safety
    /// A thread must read another's writes only after a join.
    pub(crate) unsafe fn of(elements: &'a mut [T]) -> Self {
        // SAFETY: the exclusive borrow keeps the elements alive and free of other references.
        unsafe { Self::new(elements.as_mut_ptr() as u64, elements.len()) }
    }

    #[inline(always)]
    pub(crate) fn len(self) -> usize {
        self.len
    }

    #[inline(always)]
    pub(crate) fn is_empty(self) -> bool {
        self.len == 0
    }

    #[inline(always)]
    pub(crate) fn as_ptr(self) -> *mut T {
        self.address as *mut T
    }

    #[inline(always)]
    pub(crate) fn slice(self, range: Range<usize>) -> Self {
        assert!(range.start <= range.end && range.end <= self.len, "out of a span's bounds");
        let address = self.address + range.start * size_of::<T>();
        Self { address, len: range.end - range.start, ..self }
    }

    /// Row `index`, if the span is cut into rows of `len` elements.
    #[inline(always)]
    pub(crate) fn row(self, index: usize, len: usize) -> Self {
        self.slice(index * len..(index + 1) * len)
    }

    /// All whole `U` from byte `offset` on.
    #[inline(always)]
    pub(crate) fn at<U: Pod>(self, offset: usize) -> Span<'a, U> {
        let bytes = self.len * size_of::<T>();
        assert!(offset <= bytes, "out of a span's bounds");
        let len = (bytes - offset) / size_of::<U>();
        Span { address: self.address + offset, len, elements: PhantomData }
    }

    #[inline(always)]
    pub(crate) fn get(self, index: usize) -> T {
        // SAFETY: the element is in bounds, and any bytes are a `T`.
        unsafe { self.row(index, 1).as_ptr().read_unaligned() }
    }

    #[inline(always)]
    pub(crate) fn set(self, index: usize, value: T) {
        // SAFETY: the element is in bounds.
        unsafe { self.row(index, 1).as_ptr().write_unaligned(value) }
    }

    #[inline(always)]
    pub(crate) fn iter(self) -> impl DoubleEndedIterator<Item = T> + Clone + use<'a, T> {
        (0..self.len).map(move |index| self.get(index))
    }

    pub(crate) fn fill(self, value: T) {
        (0..self.len).for_each(|index| self.set(index, value));
    }

    /// The spans are equally long, and may overlap.
    #[inline(always)]
    pub(crate) fn copy_from(self, from: Span<'_, T>) {
        assert_eq!(self.len, from.len, "spans of different lengths");
        // SAFETY: both spans have so many bytes.
        unsafe {
            self.at::<u8>(0).as_ptr().copy_from(from.as_ptr().cast(), self.len * size_of::<T>())
        }
    }

    #[inline(always)]
    pub(crate) fn write(self, from: &[T]) {
        // SAFETY: the new span is only read, and within the borrow.
        self.copy_from(unsafe { Span::new(from.as_ptr() as u64, from.len()) });
    }

    #[inline(always)]
    pub(crate) fn read(self, to: &mut [T]) {
        // SAFETY: only this thread sees the new span.
        unsafe { Span::of(to) }.copy_from(self);
    }

    pub(crate) fn to_vec(self) -> Vec<T> {
        self.iter().collect()
    }
}

macro_rules! atomics {
    ($($word:ty => $atomic:ty),*) => {$(
        impl<'a> Span<'a, $word> {
            /// A word that all its users access atomically.
            pub(crate) fn atomic(self, index: usize) -> &'a $atomic {
                let word = self.row(index, 1).as_ptr();
                assert!(word.is_aligned(), "a misaligned flag");
                // SAFETY: the word is in bounds and aligned, and atomics may be shared.
                unsafe { <$atomic>::from_ptr(word) }
            }
        }
    )*};
}
atomics!(u32 => AtomicU32, u64 => AtomicU64);
