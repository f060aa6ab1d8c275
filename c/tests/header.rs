//! The header is in the repository, so that changes to it show in review.

use std::path::Path;
use std::{env, fs};

#[test]
fn the_header_is_what_the_sources_generate() {
    let folder = Path::new(env!("CARGO_MANIFEST_DIR"));
    let mut config = cbindgen::Config::from_file(folder.join("cbindgen.toml")).unwrap();
    config.trailer = Some(fs::read_to_string(folder.join("src/inline.h")).unwrap());
    let builder = cbindgen::Builder::new().with_config(config).with_src(folder.join("src/lib.rs"));
    let (mut generated, path) = (Vec::new(), folder.join("include/ferro_ep.h"));
    builder.generate().unwrap().write(&mut generated);
    if env::var_os("FERRO_EP_WRITE_HEADER").is_some() {
        fs::write(&path, &generated).unwrap();
    }
    assert!(fs::read(path).unwrap() == generated, "the header is out of date; run make header");
}
