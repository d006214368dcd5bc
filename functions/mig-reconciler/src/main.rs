//! Brings nodes to their declared or on-demand MIG layouts.

#[tokio::main(flavor = "current_thread")]
async fn main() -> Result<(), lambda_runtime::Error> {
    gpuslice_control::serve(gpuslice_control::reconcile::handle).await
}
