//! Exports a relay's spans over OTLP/HTTP, if the `OTEL_*` variables ask for that.

use std::{env, sync::OnceLock, time::Duration};

use miette::{Result, bail, miette};
use opentelemetry::{InstrumentationScope, Key, trace::TracerProvider};
use opentelemetry_otlp::SpanExporter;
use opentelemetry_sdk::{Resource, trace::SdkTracerProvider};
use sendoff::{RelayBuilder, destinations::http::Url};
use sendoff_destinations::tls::install_provider;

/// How long exit may wait for the last spans to be exported.
const FLUSH_TIMEOUT: Duration = Duration::from_secs(1);

static PROVIDER: OnceLock<SdkTracerProvider> = OnceLock::new();

/// Gives the relay a tracer, if the variables ask for one.
pub(crate) fn attach(relay: RelayBuilder) -> Result<RelayBuilder> {
    if !is_enabled()? {
        return Ok(relay);
    }
    let provider = match PROVIDER.get() {
        // A reload keeps the exporter, with the spans that it has yet to send.
        Some(provider) => provider,
        None => {
            install_provider();
            let exporter = SpanExporter::builder().with_http().build();
            let exporter = exporter.map_err(|error| miette!("cannot export traces: {error}"))?;
            let provider = SdkTracerProvider::builder().with_resource(resource());
            PROVIDER.get_or_init(|| provider.with_batch_exporter(exporter).build())
        }
    };
    let scope = InstrumentationScope::builder("sendoff").with_version(env!("CARGO_PKG_VERSION"));
    Ok(relay.tracer(provider.tracer_with_scope(scope.build())))
}

/// The longest that [`flush`] can take.
pub(crate) fn flush_time() -> Duration {
    PROVIDER.get().map_or(Duration::ZERO, |_| FLUSH_TIMEOUT)
}

/// Sends the spans that are left. The library logs a failure.
pub(crate) fn flush() {
    _ = PROVIDER.get().map(|provider| provider.shutdown_with_timeout(FLUSH_TIMEOUT));
}

/// Whether tracing is on. The variables are validated here, because the library would silently
/// ignore a mistake, or quote an endpoint with its password.
fn is_enabled() -> Result<bool> {
    let endpoint = otlp_setting("ENDPOINT");
    let disabled = setting("OTEL_SDK_DISABLED").is_some_and(|it| it.eq_ignore_ascii_case("true"));
    match setting("OTEL_TRACES_EXPORTER").as_deref() {
        _ if disabled => return Ok(false),
        Some("none") => return Ok(false),
        None if endpoint.is_none() => return Ok(false),
        None | Some("otlp") => {}
        Some(other) => bail!("OTEL_TRACES_EXPORTER is {other:?}; set it to otlp or none"),
    }
    if let Some((name, protocol)) = otlp_setting("PROTOCOL").filter(|(_, p)| p != "http/protobuf") {
        bail!("{name} is {protocol:?}; set it to http/protobuf, whose usual port is 4318");
    }
    if let Some((name, endpoint)) = endpoint {
        endpoint.parse::<Url>().map_err(|error| miette!("{name}: {error}"))?;
    }
    Ok(true)
}

/// The resource attributes from the environment, with `sendoff` as the default service name.
fn resource() -> Resource {
    let given = Resource::builder().build();
    match given.get(&Key::new("service.name")) {
        Some(name) if !name.as_str().starts_with("unknown_service") => given,
        _ => Resource::builder().with_service_name("sendoff").build(),
    }
}

/// The name and value of the OTLP variable for traces, or else of the general one.
fn otlp_setting(suffix: &str) -> Option<(String, String)> {
    let names = ["TRACES_", ""].map(|signal| format!("OTEL_EXPORTER_OTLP_{signal}{suffix}"));
    names.into_iter().find_map(|name| setting(&name).map(|value| (name, value)))
}

fn setting(name: &str) -> Option<String> {
    env::var(name).ok().filter(|value| !value.is_empty())
}
