//! The committed header is the one that the source generates.

use std::path::Path;

#[test]
fn each_constant_has_the_number_of_its_kind_type_or_operation() {
    let header = include_str!("../include/weftlink.h").replace('_', "").to_lowercase();
    let kinds = weftlink_collectives::Kind::ALL.iter().map(|it| format!("{it:?}")).enumerate();
    let types = weftlink_collectives::DataType::ALL.iter().map(|it| format!("{it:?}")).enumerate();
    let ops = weftlink::Op::ALL.iter().map(|it| format!("{it:?}")).enumerate();
    for (number, name) in kinds.chain(types).chain(ops) {
        let line = format!("#define weftlink{} {number}\n", name.to_lowercase());
        assert!(header.contains(&line), "{line}");
    }
}

#[test]
fn the_header_is_up_to_date() {
    let package = Path::new(env!("CARGO_MANIFEST_DIR"));
    let config = cbindgen::Config::from_file(package.join("cbindgen.toml")).unwrap();
    let bindings =
        cbindgen::Builder::new().with_config(config).with_src(package.join("src/lib.rs"));
    let mut generated = Vec::new();
    bindings.generate().unwrap().write(&mut generated);

    let header = package.join("include/weftlink.h");
    if std::env::var_os("UPDATE_HEADER").is_some() {
        std::fs::write(&header, &generated).unwrap();
    }
    assert!(std::fs::read(header).unwrap() == generated, "the header is stale: run `make header`");
}
