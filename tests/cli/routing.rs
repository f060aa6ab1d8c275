//! `--routing`.

use std::io::Write;

use tempfile::NamedTempFile;

use crate::{Ran, briefly, launch, number, program};

const CHECK: &str = "check --json --backend host --hidden 8 --op dispatch --memory shared";
/// Two ranks of three tokens, top-2, in C order and in Fortran order.
const IDS: [i64; 12] = [0, 1, 2, 3, 0, 0, 3, 2, 1, 3, 2, 2];
const FORTRAN_IDS: [i64; 12] = [0, 3, 2, 1, 0, 2, 1, 2, 3, 3, 0, 2];

fn file(bytes: &[u8]) -> NamedTempFile {
    let mut file = NamedTempFile::new().unwrap();
    file.write_all(bytes).unwrap();
    file
}

/// A file as `numpy.save` writes it. `descr` is a byte order, a kind and a size.
fn npy(version: u8, descr: &str, fortran_order: bool, shape: &str, ids: &[i64]) -> NamedTempFile {
    let order = if fortran_order { "True" } else { "False" };
    let header = format!("{{'descr': '{descr}', 'fortran_order': {order}, 'shape': {shape}, }}");
    let length_bytes = if version == 1 { 2 } else { 4 };
    let header = format!("{header:<0$}\n", 128 - 9 - length_bytes);
    let mut bytes = [b"\x93NUMPY", &[version, 0][..]].concat();
    bytes.extend(&header.len().to_le_bytes()[..length_bytes]);
    bytes.extend(header.as_bytes());
    let size: usize = descr[2..].parse().unwrap_or(8);
    for id in ids {
        match descr.starts_with('>') {
            true => bytes.extend(&id.to_be_bytes()[8 - size..]),
            false => bytes.extend(&id.to_le_bytes()[..size]),
        }
    }
    file(&bytes)
}

fn check(file: &NamedTempFile, flags: &str) -> Ran {
    Ran::of(program(&format!("{CHECK} {flags} --routing")).arg(file.path()))
}

/// The ranks, the experts, the compact rows, and those of them that cross between ranks.
fn summary(ran: &Ran) -> [usize; 4] {
    let record = &ran.records()[0];
    let [ranks, experts, rows, bytes] =
        ["ranks", "experts", "rows", "remote_bytes"].map(|field| number(record, field) as usize);
    [ranks, experts, rows, bytes / 16]
}

#[test]
fn every_integer_type_and_order_gives_the_same_routing() {
    let wide =
        ["i2", "i4", "i8", "u2", "u4", "u8"].map(|kind| [format!("<{kind}"), format!(">{kind}")]);
    for descr in wide.concat().into_iter().chain(["|i1".into(), "|u1".into()]) {
        for (version, fortran_order, ids) in
            [(1, false, IDS), (2, true, FORTRAN_IDS), (3, false, IDS)]
        {
            let file = npy(version, &descr, fortran_order, "(2, 3, 2)", &ids);
            assert_eq!(summary(&check(&file, "")), [2, 4, 7, 2], "{descr}, version {version}");
        }
    }
}

#[test]
fn two_dimensions_are_split_over_any_ranks() {
    let file = npy(1, "<i4", false, "(6, 2)", &IDS);
    assert_eq!(summary(&check(&file, "")), [2, 4, 7, 2]);
    assert_eq!(summary(&check(&file, "--ranks 4")), [4, 4, 10, 9]);
    assert_eq!(summary(&check(&file, "--ranks 7")), [7, 4, 10, 8]);
    assert_eq!(summary(&check(&npy(1, "<i4", false, "(0, 2)", &[]), "")), [2, 1, 0, 0]);
}

#[test]
fn flags_may_narrow_a_file_but_not_contradict_it() {
    let file = npy(1, "<i2", false, "(2, 3, 2)", &IDS);
    assert_eq!(summary(&check(&file, "--tokens 1 --topk 2 --experts 8")), [2, 8, 2, 1]);
    check(&file, "--ranks 3").assert_fails(2, &["for 2 ranks", "has 3"]);
    check(&file, "--topk 4").assert_fails(2, &["top-k 2", "--topk is 4"]);
    check(&file, "--tokens 4").assert_fails(2, &["3 tokens", "--tokens is 4"]);
}

#[test]
fn a_servers_dump_is_replayed_by_layer_and_each_reading_is_stated() {
    // Three tokens of two layers. Layer 0 is dense, and layer 1 has rank 1's ids.
    let file = npy(1, "<i2", false, "(3, 2, 2)", &[0, 0, 3, 2, 0, 0, 1, 3, 0, 0, 2, 2]);
    let ran = check(&file, "--layer 1");
    assert_eq!(summary(&ran), [2, 4, 4, 2]);
    assert!(ran.stderr.contains("as 3 tokens of 2 layers, and took layer 1\n"), "{ran:?}");
    assert!(check(&file, "--layer 0").stderr.contains("as in a dense layer"));
    check(&file, "--layer 2").assert_fails(1, &["[3, 2, 2]", "more than 2 layers"]);
    check(&npy(1, "<i2", false, "(6, 2)", &IDS), "--layer 0").assert_fails(1, &["[6, 2]"]);

    let ran = check(&file, "");
    assert_eq!(summary(&ran)[0], 3);
    assert!(ran.stderr.contains("as 3 ranks of 2 tokens") && ran.stderr.contains("--layer"));
    check(&file, "--ranks 2").assert_fails(2, &["for 3 ranks", "--layer"]);
    check(&npy(1, "<i2", false, "(300, 1, 1)", &[0; 300]), "").assert_fails(2, &["--layer"]);
}

#[test]
fn a_hostile_header_is_refused_at_once() {
    let nested = |open: &str, close: &str| {
        let text = format!("{{'descr': {}{}}}\n", open.repeat(80), close.repeat(80));
        file(
            &[b"\x93NUMPY\x01\x00", &(text.len() as u16).to_le_bytes()[..], text.as_bytes()]
                .concat(),
        )
    };
    let huge = "4611686018427387904";
    for (file, flags, word) in [
        (nested("[", "]"), "", "nested"),
        (nested("(", ")"), "", "nested"),
        (nested("{", ""), "", "nested"),
        (file(b"\x93NUMPY\x02\x00\xff\xff\xff\xff{"), "", "4294967295 bytes"),
        (npy(1, "<i2", false, &format!("(1, {huge}, 2)"), &IDS), "--layer 1", "truncated"),
        (npy(1, "<i2", false, &format!("(4, {huge}, 2)"), &IDS), "--layer 1", "fewer tokens"),
    ] {
        let mut command = briefly(&format!("{CHECK} {flags} --routing"));
        Ran::of(command.arg(file.path())).assert_fails(1, &[word]);
    }
}

#[test]
fn a_bad_file_is_explained() {
    for (file, words) in [
        (file(b""), &["not a .npy file"][..]),
        (file(b"0,1\n2,3\n4,5\n"), &["not a .npy file"]),
        (file(b"PK\x03\x04"), &["numpy.savez"]),
        (npy(1, "<f4", false, "(6, 2)", &IDS), &["<f4", "integer"]),
        (npy(1, "|b1", false, "(6, 2)", &IDS), &["b1", "integer"]),
        (npy(1, "|O", false, "(6, 2)", &IDS), &["integer"]),
        (npy(1, "<i4", false, "(12,)", &IDS), &["[12]", "[tokens, topk]"]),
        (npy(1, "<i4", false, "(1, 2, 3, 2)", &IDS), &["[1, 2, 3, 2]"]),
        (npy(1, "<i4", false, "(6, 0)", &[]), &["[6, 0]"]),
        (npy(1, "<i4", false, "(7, 2)", &IDS), &["truncated"]),
        (npy(1, "<i4", false, "(99999999999, 99999999999)", &IDS), &["fewer tokens"]),
        (npy(1, "<u8", false, "(1, 2)", &[0, -1]), &["18446744073709551615", "signed"]),
    ] {
        check(&file, "").assert_fails(1, words);
    }
    Ran::of(&mut program("check --routing absent.npy")).assert_fails(1, &["absent.npy", "No such"]);
}

#[test]
fn an_id_out_of_range_names_rank_token_and_slot() {
    for id in [4, -2, (1 << 32) + 3] {
        let mut ids = IDS;
        (ids[0], ids[9]) = (-1, id);
        let file = npy(1, "<i8", false, "(2, 3, 2)", &ids);
        let words = ["rank 1", "token 1, slot 1", &format!("expert {id}")];
        check(&file, "--experts 4").assert_fails(1, &words);
        let mut job = launch(2, "bench --backend host --hidden 8 --experts 4 --routing");
        Ran::of(job.arg(file.path())).assert_fails(1, &words);
    }
}

#[test]
fn a_real_models_routing_is_replayed() {
    for (name, mut command) in [("typical", program(CHECK)), ("skewed", launch(8, CHECK))] {
        let path = format!("{}/tests/data/granite-{name}.npy", env!("CARGO_MANIFEST_DIR"));
        let records = Ran::of(command.args(["--routing", &path])).records();
        let expert_major = &records[1];
        assert_eq!((&expert_major["ranks"], &expert_major["experts"]), (&8.into(), &32.into()));
        assert_eq!(expert_major["rows"], 8 * 2048 * 8);
    }
}

#[test]
fn replicas_level_a_real_models_routing() {
    for (name, unlevelled) in [("typical", 1.47), ("skewed", 2.52)] {
        let path = format!("{}/tests/data/granite-{name}.npy", env!("CARGO_MANIFEST_DIR"));
        let imbalance = |replicas: &str| {
            let flags = format!("{CHECK} --layout expert --replicas {replicas} --routing");
            number(&Ran::of(program(&flags).arg(&path)).records()[0], "imbalance")
        };
        assert!((imbalance("0") - unlevelled).abs() < 0.005);
        assert!(imbalance("2") <= 1.05 && imbalance("exact") <= 1.001);
    }
}

#[test]
fn replicas_stay_in_their_domain_and_within_the_limits() {
    // Every slot names an expert of the first rank.
    let file = npy(1, "<i2", false, "(32, 2)", &[0, 1].repeat(32));
    let flags = "--ranks 4 --experts 8 --replicas exact --topology vnode:2 --network group";
    assert_eq!(number(&check(&file, flags).records()[0], "imbalance"), 2.0);
    check(&file, "--ranks 3 --replicas 1").assert_fails(2, &["2 experts", "multiple of the 3"]);
    check(&file, "--replicas 1024").assert_fails(2, &["at most 1023 spares"]);
    check(&file, "--replicas all").assert_fails(2, &["or exact"]);
}
