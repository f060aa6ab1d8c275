//! Descriptors as bytes, and over a socket.

use std::io::{Read, Write};
use std::os::unix::net::UnixStream;
use std::time::Duration;

use crate::*;

/// The frame that `send` writes, less its file descriptor.
fn frame() -> Vec<u8> {
    let (ours, mut theirs) = UnixStream::pair().unwrap();
    Allocation::new(HOST, MIB, None).unwrap().descriptor().send(&ours, TIMEOUT).unwrap();
    ours.shutdown(std::net::Shutdown::Write).unwrap();
    let mut frame = Vec::new();
    theirs.read_to_end(&mut frame).unwrap();
    frame
}

/// The frame's body: it starts after two counts, and ends before one carrier byte.
fn body() -> Vec<u8> {
    let frame = frame();
    frame[8..frame.len() - 1].to_vec()
}

#[test]
fn descriptors_follow_each_other_over_one_socket() {
    let (ours, theirs) = UnixStream::pair().unwrap();
    let allocations = [1, 2].map(|size| Allocation::new(HOST, size * MIB, None).unwrap());
    for allocation in &allocations {
        store(allocation.address(), allocation.bytes());
        allocation.descriptor().send(&ours, TIMEOUT).unwrap();
    }
    for allocation in &allocations {
        let descriptor = Descriptor::receive(&theirs, TIMEOUT).unwrap();
        assert_eq!((descriptor.owner(), descriptor.bytes()), (None, allocation.bytes()));
        let import = Import::open(HOST, &descriptor, Access::ReadOnly).unwrap();
        assert_eq!(load(import.address()), allocation.bytes());
        let maps = std::fs::read_to_string("/proc/self/maps").unwrap();
        let line = maps.lines().find(|line| line.starts_with(&format!("{:x}-", import.address())));
        assert!(line.unwrap().contains(" r--s "), "{line:?}");
    }
}

#[test]
fn plain_bytes_cannot_carry_an_fd() {
    refused(Allocation::new(HOST, 1, None).unwrap().descriptor().to_bytes(), "Descriptor::send");
    let error =
        refused(Descriptor::from_bytes(&body()), "needs 1 file descriptors but came with 0");
    assert!(matches!(error, Error::BadDescriptor { .. }));
}

#[test]
fn a_descriptor_cut_at_any_byte_says_so() {
    let body = body();
    for length in 0..body.len() {
        refused(Descriptor::from_bytes(&body[..length]), "ends early");
    }
    let frame = frame();
    for length in 0..=frame.len() {
        let (mut ours, theirs) = UnixStream::pair().unwrap();
        ours.write_all(&frame[..length]).unwrap();
        ours.shutdown(std::net::Shutdown::Write).unwrap();
        refused(Descriptor::receive(&theirs, TIMEOUT), "before the message ended");
    }
}

#[test]
fn another_version_or_tag_is_named() {
    for version in [0, 2] {
        let mut body = body();
        body[4] = version;
        body.extend([0; 100]);
        refused(Descriptor::from_bytes(&body), &format!("has version {version}"));
    }
    refused(Descriptor::from_bytes(b"not a descriptor"), "lacks FerroEP's tag");
}

#[test]
fn a_silent_sender_meets_the_deadline() {
    let (_ours, theirs) = UnixStream::pair().unwrap();
    refused(Descriptor::receive(&theirs, Duration::from_millis(20)), "timed out");
}

#[test]
fn an_fd_that_the_kernel_drops_is_reported() {
    on_processes(1, |_| {
        let (ours, theirs) = UnixStream::pair().unwrap();
        Allocation::new(HOST, 1, None).unwrap().descriptor().send(&ours, TIMEOUT).unwrap();
        let _hoard = use_up_files(0);
        refused(Descriptor::receive(&theirs, TIMEOUT), "Too many open files");
    });
}
