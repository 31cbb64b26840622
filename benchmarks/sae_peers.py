"""TopK SAEs of eai-sparsify and overcomplete, stepped as their own trainers step them."""

import os

import torch

from dataselect.devices import fast_dtype

os.environ["SPARSIFY_DISABLE_TRITON"] = "1"  # its Triton decoder needs a GPU


class Sparsify:
    """Its defaults: schedule-free Signum at the rate it derives from the number of latents."""

    def __init__(self, first_batch, latents, k):
        from schedulefree import ScheduleFreeWrapper
        from sparsify import SparseCoder, SparseCoderConfig
        from sparsify.sign_sgd import SignSGD

        self.sae = SparseCoder(first_batch.shape[1], SparseCoderConfig(num_latents=latents, k=k))
        self.sae.b_dec.data = first_batch.mean(0)
        signs = SignSGD(self.sae.parameters(), lr=5e-3 / (latents / 2**14) ** 0.5)
        self.optimizer = ScheduleFreeWrapper(signs, momentum=0.95)
        self.optimizer.train()

    def step(self, x):
        self.sae.set_decoder_norm_to_unit_norm()
        with fast_precision():
            loss = self.sae(x).fvu
        loss.backward()
        self.sae.remove_gradient_parallel_to_decoder_directions()
        self.optimizer.step()
        self.optimizer.zero_grad()

    def reconstruct(self, batches):
        self.optimizer.eval()  # swaps in the averaged weights, which are the ones it saves
        with fast_precision():
            decoded = [self.sae(x).sae_out for x in batches]
        self.optimizer.train()
        return decoded


class Overcomplete:
    """Its README's recipe: Adam at 5e-4 on the squared error, clipped at 1."""

    def __init__(self, first_batch, latents, k):
        from overcomplete.sae import TopKSAE

        self.sae = TopKSAE(first_batch.shape[1], nb_concepts=latents, top_k=k)
        self.optimizer = torch.optim.Adam(self.sae.parameters(), lr=5e-4)

    def step(self, x):
        with fast_precision():
            loss = (x - self.sae(x).reconstruction).square().mean()
        loss.backward()
        torch.nn.utils.clip_grad_norm_(self.sae.parameters(), 1.0)
        self.optimizer.step()
        self.optimizer.zero_grad()

    def reconstruct(self, batches):
        with fast_precision():
            return [self.sae(x).reconstruction for x in batches]


def fast_precision():
    """Both peers use mixed precision on a GPU only. Here they get it wherever we do."""
    return torch.autocast("cpu", enabled=fast_dtype(torch.device("cpu")) == torch.bfloat16)


# With the tokens per batch. sparsify counts its batches in text sequences, so it gets two sizes.
PEERS = [(Sparsify, 1024), (Sparsify, 4096), (Overcomplete, 1024)]
