//! The catalogue's own rules, and the reference page that follows from it.

use std::path::Path;

use weftlink_tracing::events::{EVENTS, FIELDS};
use weftlink_tracing::{Description, FORMAT_VERSION, Shape, Type};

fn event_row(event: &Description) -> String {
    let fields: Vec<_> = event.fields.iter().map(|field| format!("`{}`", field.name)).collect();
    let shape = match event.shape {
        Shape::Mark => "Mark",
        Shape::Begins(_) => "Starts a range",
        Shape::Ends(_) => "Ends it",
    };
    let payload = event.payload.map(|name| format!(", with `{name}`")).unwrap_or_default();
    let meaning = event.meaning.trim_end_matches('.');
    format!("| `{}` | {meaning} | {} | {shape}{payload} |\n", event.name, fields.join(", "))
}

fn reference_page() -> String {
    let events: String = EVENTS.iter().map(event_row).collect();
    let fields: String = (FIELDS.iter())
        .map(|field| format!("| `{}` | {} |\n", field.name, field.meaning.trim_end_matches('.')))
        .collect();
    format!(
        "# Trace events\n\n\
         `make events` writes this page from `tracing/src/events.rs`. [Tracing](tracing.md) says how \
         to record them.\nThis is version {FORMAT_VERSION} of the format.\n\n\
         ## Events\n\n\
         Each is `weftlink:NAME` in LTTng, and has `job` and `rank` before the fields below.\n\n\
         | Name | When | Fields | NVTX |\n| --- | --- | --- | --- |\n{events}\n\
         ## Fields\n\n| Name | Meaning |\n| --- | --- |\n{fields}"
    )
}

#[test]
fn the_reference_page_is_up_to_date() {
    let path = Path::new(env!("CARGO_MANIFEST_DIR")).join("../docs/events.md");
    if std::env::var_os("UPDATE_EVENTS").is_some() {
        std::fs::write(&path, reference_page()).unwrap();
    }
    assert!(std::fs::read_to_string(path).unwrap() == reference_page(), "run `make events`");
}

#[test]
fn payloads_and_keys_are_numbers_that_the_event_has() {
    assert_eq!([FIELDS[0].name, FIELDS[1].name], ["job", "rank"]);
    for event in EVENTS {
        let key = match event.shape {
            Shape::Mark => &[],
            Shape::Begins(range) | Shape::Ends(range) => range.key,
        };
        assert!(key.len() <= 2, "{}", event.name);
        for name in key.iter().chain(&event.payload) {
            let field = event.fields.iter().find(|field| field.name == *name);
            assert!(field.is_some_and(|field| field.kind != Type::Text), "{}: {name}", event.name);
        }
        let begins = matches!(event.shape, Shape::Begins(_));
        assert_eq!(begins, event.name.ends_with("_begin"), "{}", event.name);
        assert_eq!(matches!(event.shape, Shape::Ends(_)), event.name.ends_with("_end"));
    }
}
