import pytest
import torch


@pytest.fixture(autouse=True)
def seeded_on_one_thread():
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    torch.manual_seed(0)
    yield
    torch.set_num_threads(threads)


@pytest.fixture
def randomise():
    """Move every weight and statistic off its initial value, which would hide most mistakes."""

    @torch.no_grad()
    def apply(model):
        for name, value in model.state_dict().items():
            if name.endswith("running_var"):
                value.uniform_(0.5, 1.5)
            elif value.ndim > 1 and not name.endswith("log_rate"):
                value.normal_(0, value[0].numel() ** -0.5)
            elif value.is_floating_point():
                value.add_(0.1 * torch.randn_like(value))
        return model

    return apply
