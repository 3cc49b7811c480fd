"""What `serve` puts around the page and the API: launch, access and clean-up."""
