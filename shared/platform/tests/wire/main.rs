mod identity;
mod login;
mod messages;
mod rows;
mod settings;
mod signing;

use gpuslice_core::catalog::Catalog;
use gpuslice_core::reservation::Request;
use gpuslice_core::time::Timestamp;
use gpuslice_platform::wire::message::{Message, Rejection};
use serde_json::{Value, json};

const ID: &str = "0a1b2c3d-0000-4000-8000-000000000001";
const NOON: Timestamp = Timestamp::from_secs(1_798_891_200);

fn message(fields: Value) -> Message {
    let mut body = json!({ "reservation_id": ID, "user_id": "ada", "version": "0.7.16" });
    body.as_object_mut().unwrap().extend(fields.as_object().unwrap().clone());
    Message::parse(&body.to_string()).unwrap()
}

/// What the CLI sends by default, with these fields changed.
fn reserve(changes: Value) -> Message {
    let mut fields = json!({
        "gpu_type": "h100", "gpu_count": 1, "duration_hours": 2.0, "name": null, "github_user": "ada-gh",
        "created_at": "2020-01-01T00:00:00", "status": "pending", "jupyter_enabled": false,
        "recreate_env": false, "no_persistent_disk": false, "preserve_entrypoint": false,
    });
    fields.as_object_mut().unwrap().extend(changes.as_object().unwrap().clone());
    message(fields)
}

fn request(changes: Value) -> Result<Request, Rejection> {
    reserve(changes).request(ID.parse().unwrap(), &Catalog::builtin(), NOON, NOON)
}
