//! With the feature `lttng`, turns the catalogue into the shared object that holds the probes.

#![cfg_attr(feature = "lttng", allow(dead_code, unreachable_pub))]

#[cfg(feature = "lttng")]
#[path = "src/events.rs"]
mod events;
#[cfg(feature = "lttng")]
#[path = "src/schema.rs"]
mod schema;

/// The events call it, and nothing here calls them.
#[cfg(feature = "lttng")]
fn record(_: usize, _: &schema::Origin, _: &[schema::Value<'_>]) {}

fn main() {
    println!("cargo::rerun-if-changed=src/probes.c");
    #[cfg(feature = "lttng")]
    probes::compile();
}

#[cfg(feature = "lttng")]
mod probes {
    use std::hash::{DefaultHasher, Hash, Hasher};
    use std::path::PathBuf;

    use crate::events::{EVENTS, FIELDS};
    use crate::schema::{Description, FORMAT_PREFIX, FORMAT_VERSION, Field, Type};

    pub fn compile() {
        let found = pkg_config::Config::new()
            .atleast_version("2.13")
            .cargo_metadata(false)
            .probe("lttng-ust");
        let Ok(lttng) = found else {
            return println!(
                "cargo::error=the feature `lttng` needs pkg-config and the development files of \
                 lttng-ust 2.13 or later; install liblttng-ust-dev or lttng-ust-devel"
            );
        };
        let folder = PathBuf::from(std::env::var_os("OUT_DIR").expect("Cargo sets it"));
        let header = header();
        std::fs::write(folder.join("events.h"), &header).expect("OUT_DIR can be written");

        // Copies of Weftlink in one process share the object only if they would build the same one.
        let mut hasher = DefaultHasher::new();
        (header, include_str!("src/probes.c")).hash(&mut hasher);
        let soname = format!("libweftlink-probes-{:016x}.so", hasher.finish());
        println!("cargo::rustc-env=PROBES_SONAME={soname}");

        let mut build = cc::Build::new();
        build.opt_level(2).debug(false).pic(true).include(&folder).includes(&lttng.include_paths);
        let mut command = build.get_compiler().to_command();
        command.args(["-shared", "-s", "-fvisibility=hidden", "src/probes.c", "-o"]);
        command.arg(folder.join("probes.so")).arg(format!("-Wl,-soname,{soname}"));
        // Nothing refers to the section that lists the tracepoints, except by its bounds.
        command.arg("-Wl,--no-gc-sections");
        for path in &lttng.link_paths {
            command.arg("-L").arg(path);
        }
        command.args(lttng.libs.iter().map(|name| format!("-l{name}")));
        let status = command.arg("-llttng-ust-tracepoint").status().expect("a C compiler");
        assert!(status.success(), "cannot compile the LTTng probes: {command:?}");
    }

    fn header() -> String {
        let events: String = EVENTS.iter().map(event).collect();
        let list: String =
            EVENTS.iter().zip(0..).map(|(event, at)| format!(" X({at}, {})", event.name)).collect();
        format!(
            "#undef LTTNG_UST_TRACEPOINT_PROVIDER\n\
             #define LTTNG_UST_TRACEPOINT_PROVIDER weftlink\n\
             #undef LTTNG_UST_TRACEPOINT_INCLUDE\n\
             #define LTTNG_UST_TRACEPOINT_INCLUDE \"events.h\"\n\
             #if !defined(EVENTS_H) || defined(LTTNG_UST_TRACEPOINT_HEADER_MULTI_READ)\n\
             #define EVENTS_H\n\
             #include <lttng/tracepoint.h>\n\
             #define EACH_EVENT(X){list}\n\
             {events}\
             #endif\n\
             #include <lttng/tracepoint-event.h>\n"
        )
    }

    /// The first word is the session, which filters can test and which is not recorded.
    fn event(Description { name, fields, .. }: &Description) -> String {
        let fields: String = FIELDS[..2].iter().chain(*fields).zip(1..).map(field).collect();
        format!(
            "LTTNG_UST_TRACEPOINT_EVENT(weftlink, {name}, LTTNG_UST_TP_ARGS(const uint64_t *, words),\n\
             LTTNG_UST_TP_FIELDS(lttng_ust_field_integer_nowrite(uint64_t, session, words[0])\n\
             {fields}))\n\
             LTTNG_UST_TRACEPOINT_MODEL_EMF_URI(weftlink, {name}, \"{FORMAT_PREFIX}{FORMAT_VERSION}\")\n"
        )
    }

    fn field((Field { name, kind, .. }, at): (&&Field, usize)) -> String {
        match kind {
            Type::Rank => format!("lttng_ust_field_integer(int64_t, {name}, words[{at}])\n"),
            Type::Small => format!("lttng_ust_field_integer(uint32_t, {name}, words[{at}])\n"),
            Type::Large => format!("lttng_ust_field_integer(uint64_t, {name}, words[{at}])\n"),
            Type::Id => format!("lttng_ust_field_integer_hex(uint64_t, {name}, words[{at}])\n"),
            Type::Text => format!("lttng_ust_field_string({name}, (const char *)words[{at}])\n"),
        }
    }
}
